"""Public examples: where descent starts, and the search for private rows among them."""

import hashlib
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.spatial import KDTree
from scipy.stats import hypergeom

from refimpl import checks
from refimpl.dispatch import Array, to_host
from refimpl.embedding import Embedder
from refimpl.inputs import containers, ids, raw
from refimpl.inputs.batches import Batch, checked, joined, raw_batches
from refimpl.inputs.encoding import CONSTANT, Encoding
from refimpl.inputs.labels import class_indices, has_names, require_no_names
from refimpl.inputs.sparse import CompressedRows
from refimpl.mechanisms.clipping import unit_rows
from refimpl_common import chunks
from refimpl_common.survey import Survey, training_order

_NORM = 14.0
"""Of a class's weights, in a start that is fully trusted."""
# For the search.
_WIDTH = 8
_EXACT, _ROUNDED = 1e-5, 1e-2  # distances between unit rows: float32's, and bfloat16's
_RARE = 2
_PROBES, _CHUNK = 2048, 2**16
_CHANCE = 1e-4
_BITS = 64  # in a row that nobody repeats by chance
_TYPED = 1 / 8  # of the classes' names, the most that people are taken to have typed


class WithNames(tuple[Array, Array]):
    """A pair (X, y) for `public=`, whose rows were embedded from the public class list.

    They are public whoever has typed the same words, so a private row may equal one.

    Parameters
    ----------
    x, y
        The public examples, and their labels.
    names
        How many of the first rows are names. By default all are.

    Examples
    --------
    >>> import numpy as np, refimpl
    >>> names = refimpl.WithNames(np.eye(2), ["fee", "card"])
    >>> model = refimpl.PrivateClassifier(classes=["card", "fee"])
    >>> model.fit(np.eye(2), ["fee", "card"], public=names).classes_.tolist()
    ['card', 'fee']
    """

    names: int

    def __new__(cls, x: Array, y: Array, names: int | None = None) -> "WithNames":
        pair = super().__new__(cls, (x, y))
        pair.names = len(y) if names is None else checks.integer("names", names, minimum=0)
        return pair

    def __getnewargs__(self) -> tuple[Any, ...]:
        return tuple(self)


@dataclass(frozen=True)
class PublicExamples:
    x: Array
    """Unit rows on the host."""
    y: Array
    columns: list[str] | None
    names: int
    given: Array = None
    """The rows as they came, in case they are a table's."""

    @classmethod
    def of(cls, public: Any, embedder: Embedder | None = None) -> "PublicExamples":
        if not isinstance(public, list | tuple) or len(public) != 2:
            raise TypeError("public must be a pair (X, y) of rows that need no privacy")
        try:
            X = public[0] if embedder is None else raw.unmistakable(public[0])
            batches = []
            for first, batch in raw_batches(X, public[1]):
                ids.require_aligned(X=batch.x, y=batch.y)
                batches.append(checked(batch._replace(x=raw.embedded(batch.x, embedder)), first))
            x, y, _ = joined([batch._replace(x=to_host(batch.x)) for batch in batches])
        except (TypeError, ValueError) as error:
            raise type(error)(f"in the public examples, {error}") from error
        if y.ndim != 1:
            raise ValueError("each public example needs one label, not a row of several")
        columns = containers.column_names(containers.with_names(public[0], x))
        names = public.names if isinstance(public, WithNames) else 0
        return cls(unit_rows(x.astype(np.float64)), y, columns, names, x)

    def encoded(self, encoding: Encoding) -> "PublicExamples":
        """As rows of a table. If it has texts, these are its first text, with nothing beside it."""
        if not (texts := encoding.schema.texts):
            return replace(self, x=unit_rows(encoding.rows(self.given).astype(np.float64)))
        parts = [
            c.weight * self.x if c.name == texts[0] else np.zeros((len(self.y), c.size))
            for c in encoding.columns
        ]
        return replace(self, x=unit_rows(np.hstack([*parts, np.full((len(self.y), 1), CONSTANT)])))

    def overlap(self) -> "Overlap | None":
        x, y = self.x[self.names :], self.y[self.names :]
        return Overlap(x, y, self.names) if len(y) else None

    def digest(self) -> str:
        return hashlib.sha256(self.x.tobytes() + repr(self.y.tolist()).encode()).hexdigest()

    def start(self, survey: Survey, names: Array | None) -> Array | None:
        """The classes' means, less the mean of those. A class with no example gets zeros.

        It is None if they do not differ. `names` stand for the classes if the examples use them.
        """
        if self.x.shape[1] != survey.width:
            raise ValueError(
                f"the public examples have width {self.x.shape[1]}, but X has {survey.width}; "
                "embed both with the same model"
            )
        if (columns := survey.form["columns"]) is not None and self.columns not in (None, columns):
            raise ValueError("the public examples must have the columns of X, in the same order")
        named = names if names is not None and has_names(self.y[:1]) else survey.classes
        require_no_names(self.y[:1], named)
        try:
            labels = training_order(survey.classes)[class_indices(self.y, named)]
        except ValueError as error:
            raise ValueError(f"in the public examples, {error}") from error
        means, counts = np.zeros((len(survey.classes), survey.width)), np.zeros(len(survey.classes))
        np.add.at(means, labels, self.x)
        np.add.at(counts, labels, 1)
        known = means[counts > 0] / counts[counts > 0, None]
        known -= known.mean(axis=0)
        size = math.sqrt(np.mean(np.sum(known**2, axis=1)))
        if size < 1e-6:
            return None
        means[counts > 0] = known * (_NORM / size)
        return means


class Overlap:
    """Finds private rows among the public examples, in the pass that checks the rows.

    Only a row's direction counts, so rows are compared by a short sketch of it, within the rounding
    of another dtype or of a text file. A row that three people have is nobody's. Any other match is
    a copy if the rows are real-valued. If they take few values, some examples match by chance, and
    how often people match each other says how many.

    It decides only whether a fit is refused, and changes nothing about how a row is read.
    """

    def __init__(self, examples: Array, labels: Array, first: int) -> None:
        """`first` is the number that the first of these examples has in a message."""
        width = examples.shape[1]
        normals = np.random.default_rng(0).normal(size=(width, _WIDTH)) / _WIDTH**0.5
        self._projection = normals if width >= _WIDTH else np.eye(width)
        self._examples, self._labels, self._first = examples, labels, first
        self._queries = examples @ self._projection
        """The examples' sketches, and then those of some private rows, the probes."""
        self._nearest: Array = None
        """For each query, the distances and the numbers of the nearest few people."""
        self._waiting: list[Array] = []
        self._sum = np.zeros(width)
        self._rows = self._searched = 0

    def add(self, batch: Batch) -> None:
        x, count = batch.x, batch.x.shape[0]
        if x.shape[1] != len(self._projection):
            return
        people = self._rows + np.arange(count) if batch.groups is None else _numbered(batch.groups)
        width = _WIDTH if isinstance(x, CompressedRows) else x.shape[1]
        for span in chunks.spans(count, chunks.block_rows(width, scale=1 / 4)):
            self._waiting.append(np.column_stack([self._sketch(x[span, ...]), people[span]]))
            self._rows += len(self._waiting[-1])
            if self._rows - self._searched >= _CHUNK:
                self._search()

    def refuse(self, first_rows: Array) -> None:
        self._search()
        if self._rows and len(copies := np.flatnonzero(self._copies(first_rows))):
            raise ValueError(
                "public holds the private rows, or some of them, which the model would reveal; "
                f"leave out its rows {ids.listed((self._first + copies).tolist())}, counting from "
                "0. If they are the embedded names of the classes, pass "
                "public=refimpl.WithNames(X, y)"
            )

    def _sketch(self, x: Array) -> Array:
        if isinstance(x, CompressedRows):
            x = x.matrix.astype(np.float64)
            norms = np.sqrt(x.multiply(x).sum(axis=1)).reshape(-1, 1)
            x = x.multiply(1 / np.where(norms > 0, norms, 1))
        else:
            x = to_host(x)
            is_fine = x.dtype == np.float64 or x.shape[1] < _WIDTH
            x = unit_rows(x.astype(np.float64 if is_fine else np.float32, copy=False))
        self._sum += np.ravel(x.sum(axis=0))
        return x @ self._projection.astype(x.dtype)

    def _search(self) -> None:
        if not self._waiting:
            return
        rows, self._waiting, self._searched = np.concatenate(self._waiting), [], self._rows
        if self._nearest is None:
            self._queries = np.concatenate([self._queries, rows[:: -(-len(rows) // _PROBES), :-1]])
            self._nearest = np.empty((2, len(self._queries), 0))
        # More holders of a row tell nothing more, and would slow the tree down.
        rows, most = np.unique(rows, axis=0), _RARE + 2
        rows = np.delete(
            rows, most + np.flatnonzero((rows[most:] == rows[:-most])[:, :-1].all(1)), 0
        )
        distances, at = KDTree(rows[:, :-1]).query(
            self._queries, most, distance_upper_bound=_ROUNDED
        )
        found = np.concatenate([self._nearest, [distances, rows[at % len(rows), -1]]], axis=2)
        found = _nearest_first(found)
        found[0][np.tril(found[1][:, :, None] == found[1][:, None, :], -1).any(axis=2)] = np.inf
        self._nearest = _nearest_first(found)[:, :, :most]

    def _copies(self, first_rows: Array) -> Array:
        """For each example, whether it is taken for a private row."""
        count, width = self._examples.shape
        # So few directions fit in a plane that real-valued rows come close by chance.
        limits = _EXACT if width > 3 else 1e-12, _EXACT, _ROUNDED
        same, close, near = (np.sum(self._nearest[0] < limit, axis=1) for limit in limits)
        is_rich, names = _bits(first_rows) >= _BITS, self._names(near[:count] > 0)
        is_held = (same[:count] > 0) & ~names
        # Even if the private rows are themselves repeated, chance does not explain these.
        if (count == self._rows and is_held.all()) or (is_rich and 2 * is_held.sum() > count):
            return is_held
        if is_rich and (is_hit := is_held & (same[:count] <= _RARE)).any():
            return is_hit
        for holders in (close, near):
            is_hit = (holders[:count] > 0) & (holders[:count] <= _RARE) & ~names
            # A probe is its own match. Real-valued rows that are equal say nothing of chance.
            others = holders[count:] - (same[count:] if is_rich else 1)
            hits, twins = is_hit.sum(), np.sum((others > 0) & (others <= _RARE))
            # Fisher's exact test of whether the examples could have been drawn as the probes were.
            is_unlikely = hypergeom.sf(hits - 1, len(holders), hits + twins, count) < _CHANCE
            if is_unlikely or (hits and is_rich and width >= _WIDTH and not others.any()):
                return is_hit
        return np.zeros(count, bool)

    def _names(self, matched: Array) -> Array:
        """The examples that look like the classes' names, of which people do type a few.

        They come first, one for each class, and are of another kind than the rows: their mean is
        further from the rows' than that of a sample would be.
        """
        classes, mean = len(np.unique(self._labels)), self._sum / self._rows
        is_first = np.arange(len(matched)) < classes
        if len(np.unique(self._labels[:classes])) < classes:
            return np.zeros_like(is_first)
        gap = np.sum((self._examples[:classes].mean(axis=0) - mean) ** 2)
        is_apart = gap > 2 * (1 - np.sum(mean**2)) / classes
        return is_first & is_apart & (matched[:classes].mean() <= _TYPED)


def _numbered(groups: Array) -> Array:
    """A number for each row's person, which is the same in every batch and fits in a float."""
    names, places = np.unique(groups, return_inverse=True)
    return np.array([hash(str(ids.person(name))) % 2**52 for name in names.tolist()])[places]


def _nearest_first(found: Array) -> Array:
    return np.take_along_axis(found, np.argsort(found[:1], axis=2), axis=2)


def _bits(rows: Array) -> float:
    """Roughly how many a row holds, by how often two rows agree in each column."""
    rows = np.sort(np.array([*{row.tobytes(): row for row in rows}.values()]), axis=0)
    places = np.arange(len(rows))[:, None]
    starts = np.maximum.accumulate(places * (rows != np.roll(rows, 1, axis=0)))
    pairs = np.sum(places - starts, axis=0) / max(1, places.sum())
    return float(-np.sum(np.log2(np.maximum(pairs, 2.0**-32))))
