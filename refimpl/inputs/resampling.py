"""Refusing rows that are known to come twice. Without groups, each copy would be another person.

Equal rows alone prove nothing, since people do repeat each other. The evidence is in how the rows
are drawn: a `DataLoader`'s indices, a frame's index, or a whole batch that comes again.
"""

import gc
import itertools
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from refimpl.dispatch import Array, to_host
from refimpl.inputs import containers
from refimpl.inputs.sparse import expanded
from refimpl.inputs.tables import Table

_CURE = (
    "and each copy would count as another person; give each row once, or give groups that say "
    "whose each row is. For rare classes, use class_weight='balanced'"
)
_CHANCE = 1e-4
_OPENING, _VARIED, _ENTRIES = 16, 5, 2**20


class Copies:
    """Looks for copies in one pass over rows that have no groups, given whole or in batches."""

    def __init__(self, is_whole: bool) -> None:
        self._is_whole = is_whole
        self._openings: set[int] = set()
        self._indexed: list[Array] = []
        """For frames, hashes of each row's label in the index, and of the row."""

    def add(self, given: Any, x: Array) -> None:
        """A batch's rows as they were given, and as they were read."""
        if hasattr(given, "iloc") and not (self._is_whole and given.index.is_unique):
            self._indexed.append(np.array([list(map(hash, given.index)), _hashes(x)], np.int64))
        if self._is_whole:
            return
        opening = _hashes(x[: min(_OPENING, x.shape[0], max(_VARIED, _ENTRIES // x.shape[1])), ...])
        if len(set(opening)) >= _VARIED:
            if (key := hash(tuple(opening))) in self._openings:
                raise ValueError(f"a batch comes twice, as in a second epoch, {_CURE}")
            self._openings.add(key)

    def refuse(self) -> None:
        """If rows with one label in the index are equal far more often than other rows are."""
        if not self._indexed:
            return
        labels, rows = np.concatenate(self._indexed, axis=1)
        alike, copies = _pairs(labels), _pairs(labels * 1_000_003 + rows)
        unlike, is_new = len(rows) * (len(rows) - 1) // 2 - alike, labels[1:] != labels[:-1]
        # In sorted files, rows at one place are as alike as those that follow each other.
        following = np.sum(is_new & (rows[1:] == rows[:-1])) / max(1, is_new.sum())
        rate = max((_pairs(rows) - copies + 1) / (unlike + 1), following)
        rate = min(2 * rate, (1 + rate) / 2)  # pairs are not independent, so leave room
        if not copies:
            return
        from scipy.special import betainc

        if betainc(copies, alike - copies + 1, rate) < _CHANCE:  # a binomial tail
            raise ValueError(
                f"X repeats rows together with their index, as after sampling with replacement, "
                f"{_CURE}. If they are different people's, drop the index"
            )


def _hashes(x: Array) -> list[int]:
    rows = x.bits() if isinstance(x, Table) else expanded(to_host(x))
    return [hash(row.tobytes()) for row in rows]


def _pairs(values: Array) -> int:
    """How many pairs of them are equal."""
    counts = np.unique(values, return_counts=True)[1]
    return int(np.sum(counts * (counts - 1) // 2))


def each_once(batches: Iterable[Any], in_order: bool, grouped: bool) -> Iterator[Any]:
    """The batches, unless the loaders behind them repeat rows or, with `in_order`, shuffle them.

    Rows may repeat if they have groups, either in the batches or, with `grouped`, beside them.
    """
    iterator, earlier, first = iter(batches), _Drawn(), np.zeros(0)
    progress: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
    for number, batch in enumerate(iterator):
        grouped |= batch.groups is not None
        loaders = _loaders(iterator)
        # With persistent workers, one iterator serves every epoch.
        begun = [
            loader
            for loader in loaders
            if loader._num_yielded < progress.get(loader, np.inf) and not loader._dataset_kind
        ]
        progress.update({loader: loader._num_yielded for loader in loaders})
        if begun:
            earlier.add([part for each in begun for part in _drawn_by(each, in_order, grouped)])
        is_shared = any(loader._dataset_kind and loader._num_workers > 1 for loader in loaders)
        if is_shared and not grouped and number < 2:  # an `IterableDataset`
            rows = to_host(containers.features(batch.x))
            if number and np.array_equal(first, rows):
                raise ValueError(
                    f"each of the DataLoader's workers gives the same rows, {_CURE}. Set "
                    "num_workers=0, or split the rows by get_worker_info()"
                )
            first = rows
        yield batch


class _Drawn:
    """The rows that loaders have drawn from each data set that still exists."""

    def __init__(self) -> None:
        self._rows: dict[int, tuple[weakref.ref[Any], Array]] = {}

    def add(self, drawn: list[tuple[Any, Array]]) -> None:
        """Loaders that begin together may each bring a part of the same rows."""
        if any(np.isin(rows, self._of(dataset)).any() for dataset, rows in drawn):
            raise ValueError(f"a DataLoader's rows come twice, as in a second epoch, {_CURE}")
        self._rows = {key: kept for key, kept in self._rows.items() if kept[0]() is not None}
        for dataset, rows in drawn:
            with suppress(TypeError):  # a list has no weak references
                self._rows[id(dataset)] = weakref.ref(dataset), np.append(self._of(dataset), rows)

    def _of(self, dataset: Any) -> Array:
        kept = self._rows.get(id(dataset))
        return kept[1] if kept and kept[0]() is dataset else np.zeros(0, np.int64)


def _loaders(iterator: Iterator[Any], depth: int = 7) -> list[Any]:
    """torch's iterators that this one is reading, also through generators, `map` or `zip`."""
    if hasattr(iterator, "_index_sampler"):
        return [iterator]
    held = gc.get_referents(iterator) if depth else []
    if isinstance(iterator, zip | map):  # which keep their iterators in a tuple
        held = [item for part in held if isinstance(part, tuple) for item in part]
    inner = {id(item): item for item in held if issubclass(type(item), Iterator)}
    return [loader for item in inner.values() for loader in _loaders(item, depth - 1)]


def _drawn_by(loader: Any, in_order: bool, may_repeat: bool) -> list[tuple[Any, Array]]:
    """Each data set that the loader reads, and its rows that must not come again."""
    drawn = loader._index_sampler
    sampler = getattr(drawn, "sampler", drawn)
    name = f"the DataLoader's {type(sampler).__name__}"
    if getattr(sampler, "replacement", False) and not may_repeat:
        raise ValueError(f"{name} draws rows with replacement, {_CURE}")
    if isinstance(sampler, Iterator) or not hasattr(loader._dataset, "__len__"):
        return []  # to look would use it up
    rows = len(loader._dataset)
    if getattr(sampler, "total_size", 0) > rows and not may_repeat:
        raise ValueError(
            f"{name} repeats rows to make the workers' shares equal, and each copy would count as "
            "another person; pass sampler=range(rank, len(dataset), world_size)"
        )
    # One more than there are rows shows a repeat, and a sampler may have no end.
    each = itertools.chain.from_iterable(i if isinstance(i, list) else [i] for i in sampler)
    is_sequential = type(sampler).__name__ == "SequentialSampler"
    indices = np.arange(rows) if is_sequential else np.array([*itertools.islice(each, rows + 1)])
    if indices.dtype.kind not in "iu":
        return []
    if in_order and np.any(indices[1:] < indices[:-1]) and not isinstance(sampler, list | range):
        raise ValueError(
            f"{name} shuffles the rows, so y and groups would be other rows'; put them in the "
            "batches, or turn off shuffling"
        )
    origins = [] if may_repeat else list(_by_origin(loader._dataset, indices, {}).values())
    if any(len(np.unique(own)) < len(own) for _, own in origins):
        raise ValueError(f"{name} or its data set gives a row twice, {_CURE}")
    return origins


def _by_origin(dataset: Any, indices: Array, found: dict[int, Any]) -> dict[int, Any]:
    """Each data set and its rows that these stand for, through `Subset` and `ConcatDataset`."""
    if hasattr(dataset, "indices") and hasattr(dataset, "dataset"):
        _by_origin(dataset.dataset, np.asarray(dataset.indices, np.int64)[indices], found)
    elif ends := getattr(dataset, "cumulative_sizes", None):
        for part, start, end in zip(dataset.datasets, [0, *ends], ends, strict=False):
            _by_origin(part, indices[(start <= indices) & (indices < end)] - start, found)
    else:
        _, before = found.get(id(dataset), (None, indices[:0]))
        found[id(dataset)] = dataset, np.append(before, indices)
    return found
