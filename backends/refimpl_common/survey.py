"""The first pass over a fit's rows. It finds their form, classes and people, on all workers."""

import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from refimpl import limits
from refimpl.dispatch import Array, ProcessGroup, to_host
from refimpl.inputs import ids
from refimpl.inputs.batches import Batch
from refimpl.inputs.labels import class_indices, classes_for, classes_in, joined, label_names, plain
from refimpl.inputs.reading import as_vectors
from refimpl.inputs.sparse import expanded
from refimpl.mechanisms.exact_sum import PERSON, ExactSum, cell_counts
from refimpl_common import chunks
from refimpl_common.sources import Source

_FIRST_ROWS, _FEWEST_ROWS, _FIRST_ENTRIES = 256, 8, 2**18
_AMPLE_ROWS = 2**13  # whose cells outweigh the counts that they are added to


@dataclass
class Survey:
    """The width, the dtype and the storage are public, and the classes if the caller gave them."""

    classes: Array
    form: dict[str, Any] = field(default_factory=dict)
    width: int = 0
    is_float64: bool = False
    sparse: bool = False
    grouped: bool = False
    multilabel: bool = False
    """Whether `y` is a matrix, whose columns are the classes."""
    numeric: bool = False
    """Whether `y` holds a regression's targets, which count as one class."""
    tabular: bool = False
    """Whether the rows have come through an `Encoding`."""
    first_rows: Array = None
    """A few of this worker's, on the host, for the check that observes them."""
    counts: list[int] = field(default_factory=list)
    """The rows of each of this worker's sources."""
    all_rows: int = 0
    nonzeros: int = 0
    """Of this worker's rows, if they are sparse."""
    group_sizes: Counter[Any] = field(default_factory=Counter)
    holders: dict[Any, list[int]] = field(default_factory=dict)
    """With several workers, the ranks that have rows of each group."""
    aliases: dict[Any, Any] = field(default_factory=dict)
    """Each id that looks like an earlier one, and that one."""

    @property
    def unit(self) -> str:
        return "group" if self.grouped else "row"

    @property
    def people(self) -> int:
        return len(self.group_sizes) or self.all_rows

    def sizes(self, groups: Array) -> Array:
        """For each row, its person's rows on all workers. A changed source raises later."""
        names = (self.aliases.get(name, name) for name in groups.tolist())
        return np.fromiter((self.group_sizes[name] or 1 for name in names), np.int64, len(groups))


def take_survey(
    sources: list[Source],
    classes: Array | None,
    workers: ProcessGroup,
    check: Callable[[Survey], None],
    observe: Callable[[Batch], None] | None = None,
) -> Survey:
    """Of every worker's rows. `check` is called as soon as their form is known, and again at the
    end. `observe` sees each batch of this worker's.
    """
    survey, labels = Survey(classes), None
    with workers.together():
        for source in sources:
            count = 0
            for first_row, batch in source.batches():
                if not survey.form:
                    _adopt(survey, source.reader.form)
                    check(survey)
                if survey.multilabel or survey.numeric:
                    pass  # the reader has checked all that there is to check
                elif classes is not None:
                    class_indices(batch.y, survey.classes, first_row)
                else:
                    seen = [batch.y] if labels is None else [labels, batch.y]
                    labels = np.unique(joined(seen))
                    limits.check_classes(len(labels))
                if batch.groups is not None:
                    survey.group_sizes.update(batch.groups.tolist())
                survey.nonzeros += batch.x.matrix.nnz if survey.sparse else 0
                if observe is not None:
                    batch = batch if survey.sparse else batch._replace(x=as_vectors(batch.x))
                    _sample(survey, batch.x)
                    observe(batch)
                count += batch.x.shape[0]
            survey.counts.append(count)
    survey.all_rows = sum(survey.counts)
    if workers.size > 1:
        labels = _merge(survey, labels, sources, workers)
    with workers.together():
        if not survey.all_rows:
            raise ValueError("X has no rows")
        survey.aliases = ids.aliases(survey.group_sizes)
        for alias, first in survey.aliases.items():
            survey.group_sizes[first] += survey.group_sizes.pop(alias)
            if survey.holders:
                survey.holders[first] = sorted({*survey.holders[first], *survey.holders.pop(alias)})
        if survey.classes is None:
            survey.classes = classes_in(labels, survey.all_rows)
        check(survey)
    return survey


def histogram(
    sources: list[Source],
    survey: Survey,
    cells: Callable[[Batch], Array],
    shape: tuple[int, ...],
    most: int = 1,
) -> ExactSum:
    """This worker's part of the people in each cell. `cells` gives each row up to `most` different
    ones, by their flat numbers, from that row alone.
    """

    def take() -> Array:
        counts = np.zeros(math.prod(shape), np.int64)
        for source in sources:
            for _, whole in source.batches():
                spans = chunks.spans(whole.x.shape[0], chunks.block_rows(most, least=_AMPLE_ROWS))
                for batch in map(whole.rows, spans) if most > 1 else [whole]:
                    sizes = None if batch.groups is None else survey.sizes(batch.groups)
                    counts += cell_counts(cells(batch), len(counts), sizes)
        return counts.reshape(shape)

    return ExactSum(take, shape, PERSON * math.sqrt(most), np.zeros(0))


def _sample(survey: Survey, x: Array) -> None:
    earlier = [] if survey.first_rows is None else [survey.first_rows]
    most = min(_FIRST_ROWS, max(_FEWEST_ROWS, _FIRST_ENTRIES // survey.width))
    if wanted := min(most - sum(map(len, earlier)), x.shape[0]):
        survey.first_rows = np.concatenate([*earlier, expanded(to_host(x[:wanted, ...]))])


def _adopt(survey: Survey, form: dict[str, Any]) -> None:
    survey.form, survey.width = form, form["width"]
    survey.is_float64, survey.sparse = form["dtype"] == "float64", form["storage"] == "sparse"
    survey.grouped, survey.multilabel = form["groups"] != "none", isinstance(form["labels"], int)
    survey.numeric = form["labels"] == "targets"
    if survey.numeric:
        survey.classes = np.arange(1)
    elif survey.multilabel:
        survey.classes = label_names(survey.classes, form["labels"])
    elif survey.classes is not None:
        survey.classes = classes_for(survey.classes, form["labels"] == "strings")


def _merge(
    survey: Survey, labels: Array | None, sources: list[Source], workers: ProcessGroup
) -> Array:
    """Add the other workers' findings, and return everyone's labels."""
    own = {
        "form": survey.form,
        "rows": survey.all_rows,
        "labels": [] if labels is None else labels.tolist(),
        "groups": list(survey.group_sizes.items()),
        "fingerprint": [source.fingerprint() for source in sources],
    }
    everyone = {rank: theirs for rank, theirs in enumerate(workers.gather(own)) if theirs["rows"]}
    if not everyone:
        return None
    _adopt(survey, next(iter(everyone.values()))["form"])
    survey.all_rows = sum(theirs["rows"] for theirs in everyone.values())
    survey.group_sizes = Counter()
    holders: dict[str, int] = {}
    for rank, theirs in everyone.items():
        for name, value in theirs["form"].items():
            if value != survey.form[name]:
                raise ValueError(
                    f"worker {rank}'s rows differ from worker {min(everyone)}'s in their {name}: "
                    f"{value!r:.80}, not {survey.form[name]!r:.80}"
                )
        if (other := holders.setdefault(str(theirs["fingerprint"]), rank)) != rank:
            raise ValueError(
                f"workers {other} and {rank} hold the same rows, which would count each person "
                "twice and void the guarantee; give each worker a shard of its own"
            )
        survey.group_sizes.update(dict(theirs["groups"]))
        for name, _ in theirs["groups"]:
            survey.holders.setdefault(name, []).append(rank)
    labels = [label for theirs in everyone.values() for label in theirs["labels"]]
    return plain("y", np.array(labels, dtype=object))


def training_order(classes: Array) -> Array:
    """Each sorted class's row in the weights, while they are trained.

    "2" comes before "10", so that labels from a text file meet the same noise as integers.
    """
    labels = classes.tolist()
    if classes.dtype.kind == "U" and all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", n) for n in labels):
        return np.argsort(np.argsort([int(label) for label in labels]))
    return np.arange(len(labels))
