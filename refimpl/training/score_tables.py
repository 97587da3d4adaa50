"""The noisy tables behind a classifier's `private_score`, and the figures that each gives.

| model          | table                  | its lines                | its columns          |
|----------------|------------------------|--------------------------|----------------------|
| many classes   | outcomes               | one                      | right, wrong         |
|                | outcomes by class      | the true classes         | right, wrong         |
|                | outcomes by confidence | spans between thresholds | right, wrong         |
| two classes    | outcomes by class      | the true classes         | right, wrong         |
|                | probabilities          | fixed spans              | one                  |
|                | classes by probability | spans chosen from those  | negative, positive   |
| several labels | outcomes               | one                      | all right, not       |
|                | labels at stake        | spans of their number    | one                  |
|                | outcomes by label      | the labels               | found, missed, false |

The model, its class list, the thresholds and the width are public. The number of rows is not.

Sensitivity. A row adds 1 to one cell, so the sensitivity is 1. The exception is the last table.
There a row adds 1 to each of m cells, or √(cap/m) if m passes a cap that the table before it sets,
so the sensitivity is √cap. A person adds the mean of their rows' terms, which is no longer.
`PERSON` stands for 1, and every rounding is down. A term depends on that person's rows and the
model alone, wherever the rows are in the stream.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from refimpl.dispatch import Array
from refimpl.mechanisms.exact_sum import ExactSum
from refimpl.mechanisms.releases import Accountant
from refimpl.training.intervals import Count, area_under_curve, pooled, share
from refimpl.training.report import Estimate

PERSON = 2**30
"""The integer that stands for one person. Rounding down loses under 1e-9 of one in each cell."""
_LOGITS = np.arange(-10.0, 11.0)
"""The edges of the fixed spans. The first and the last span have no outer end."""
_SPANS = 4, 60
_CALIBRATION_SPANS = 10


class Outcomes(NamedTuple):
    """One entry for each private row. With several labels a row, the first two are matrices."""

    labels: Array
    predicted: Array
    confidence: Array
    people: Array | None
    """Numbers from 0, or None if each row is a person."""

    def sums(self, rows: Array, cells: Array, weights: Array, size: int) -> Array:
        """In int64, if row `rows[i]` adds `weights[i]` to the cell `cells[i]`."""
        if self.people is not None:
            pairs, places = np.unique(self.people[rows] * size + cells, return_inverse=True)
            people, cells = np.divmod(pairs, size)
            weights = _added(places, weights, len(pairs)) // np.bincount(self.people)[people]
        return _added(cells, weights, size)


def _added(places: Array, weights: Array, size: int) -> Array:
    total = np.zeros(size, np.int64)
    np.add.at(total, places, weights)
    return total


@dataclass(frozen=True)
class Table:
    """In people."""

    cells: Array
    variance: float
    """Of the noise on each cell."""

    def __getitem__(self, index: Any) -> Count:
        """The sum of some cells."""
        cells = np.asarray(self.cells[index])
        return Count(float(cells.sum()), cells.size * self.variance)


class Scoring:
    """Each method makes one kind of model's releases, and returns the figures."""

    def __init__(
        self, outcomes: Outcomes, classes: list[Any], accountant: Accountant, z: float
    ) -> None:
        self._outcomes, self._classes, self._accountant, self._z = outcomes, classes, accountant, z

    # The smallest share is first: if ε is too small for any table, none has been released.

    def of_classes(self, cuts: list[float]) -> dict[str, Any]:
        labels, predicted, confidence, _ = self._outcomes
        wrong, parts = labels != predicted, 10 if cuts else 7
        tables = [
            self._histogram("outcomes", (0 * labels, wrong), (1, 2), 2 / parts),
            self._histogram(
                "outcomes by class", (labels, wrong), (len(self._classes), 2), 5 / (parts - 2)
            ),
        ]
        if cuts:
            spans = np.searchsorted(cuts, confidence, side="right")
            tables.append(
                self._histogram("outcomes by confidence", (spans, wrong), (len(cuts) + 1, 2))
            )
        by_span, above = tables[-1], list(enumerate(cuts, start=1))
        return {
            "accuracy": self._share(*(pooled([table[:, j] for table in tables]) for j in (0, 1))),
            "recall": self._by_class(tables[1], 1),
            "coverage": {t: self._share(by_span[i:], by_span[:i]) for i, t in above},
            "precision": {t: self._share(by_span[i:, 0], by_span[i:, 1]) for i, t in above},
        }

    def of_two_classes(self, cuts: list[float]) -> dict[str, Any]:
        labels, predicted, confidence, _ = self._outcomes
        p = np.where(predicted == 1, confidence, 1 - confidence)
        spans = np.searchsorted(expit(_LOGITS[1:-1]), p, side="right")
        spread = self._histogram("probabilities", (spans,), (len(_LOGITS) - 1,), 0.08)
        by_class = self._histogram("outcomes by class", (labels, labels != predicted), (2, 2), 0.22)

        fewest = min(by_class[0].value, by_class[1].value)
        noise = self._accountant.scale(1.0, self._accountant.remaining)
        chosen, mirrored = _even_edges(spread, fewest / noise), {t: round(1 - t, 12) for t in cuts}
        edges = sorted({*chosen, *cuts, *(mirrored[t] for t in cuts if t > 0.5)})
        spans = np.searchsorted(edges, p, side="right")
        table = self._histogram("classes by probability", (spans, labels), (len(edges) + 1, 2))

        above = {t: i for i, t in enumerate(edges, start=1)}
        coverage, precision = {}, {}
        for t in cuts:
            if t <= 0.5:  # the likelier of two classes always has so much
                coverage[t] = Estimate(1.0, 1.0, 1.0, 1.0, 1.0)
                precision[t] = self._share(by_class[:, 0], by_class[:, 1])
                continue
            low, high = above[mirrored[t]], above[t]
            right, wrong = (table[:low, j] + table[high:, 1 - j] for j in (0, 1))
            coverage[t], precision[t] = (
                self._share(right + wrong, table[low:high]),
                self._share(right, wrong),
            )
        ends = [0.0, *chosen[:: math.ceil(len(chosen) / (_CALIBRATION_SPANS - 1))], 1.0]
        lines = [0, *(above[t] for t in ends[1:-1]), None]
        return {
            "accuracy": self._share(by_class[:, 0], by_class[:, 1]),
            "recall": self._by_class(by_class, 1),
            "coverage": coverage,
            "precision": precision,
            "auc": area_under_curve(table.cells, table.variance, self._z),
            "positive_precision": {
                t: self._share(table[i:, 1], table[i:, 0]) for t, i in above.items()
            },
            "positive_recall": {
                t: self._share(table[i:, 1], table[:i, 1]) for t, i in above.items()
            },
            "calibration": {
                span: self._share(table[i:j, 1], table[i:j, 0])
                for span, (i, j) in zip(
                    itertools.pairwise(ends), itertools.pairwise(lines), strict=True
                )
            },
        }

    def of_labels(self) -> dict[str, Any]:
        """A label is at stake in a row that has it, or is said to."""
        labels, predicted = (np.asarray(part, bool) for part in self._outcomes[:2])
        count, at_stake = len(self._classes), np.sum(labels | predicted, axis=1)
        caps = np.unique(np.minimum(np.ceil(1.5 ** np.arange(count.bit_length() * 2)), count))
        spans = np.searchsorted(caps, at_stake)
        sizes = self._histogram("labels at stake", (spans,), caps.shape, 0.1)
        whole = self._histogram("outcomes", (np.any(labels != predicted, axis=1),), (2,), 0.2)

        last = np.flatnonzero(sizes.cells > 3 * math.sqrt(sizes.variance)).max(initial=0)
        cap = int(caps[min(last + 1, len(caps) - 1)])
        scaled = np.array([math.isqrt(PERSON**2 * cap // max(m, cap)) for m in range(count + 1)])
        rows, names = np.nonzero(labels | predicted)
        cells = 3 * names + np.where(labels[rows, names], ~predicted[rows, names], 2)
        terms, bound = (rows, cells, scaled[at_stake[rows]]), math.isqrt(PERSON**2 * cap) + 1
        table = self._release("outcomes by label", terms, (count, 3), bound)
        return {
            "accuracy": self._share(whole[0], whole[1]),
            "recall": self._by_class(table, 1),
            "label_precision": self._by_class(table, 2),
        }

    def _histogram(
        self, name: str, place: tuple[Array, ...], shape: tuple[int, ...], cost: float = 1.0
    ) -> Table:
        """`place` gives each row's cell, by its index on each axis."""
        cells: Array = np.ravel_multi_index(place, shape)
        terms = np.arange(len(cells)), cells, np.full(len(cells), PERSON)
        return self._release(name, terms, shape, PERSON, cost)

    def _release(
        self,
        name: str,
        terms: tuple[Array, Array, Array],
        shape: tuple[int, ...],
        bound: int,
        cost: float = 1.0,
    ) -> Table:
        """`cost` is its share of the μ² that is left."""

        def take() -> Array:
            return self._outcomes.sums(*terms, math.prod(shape)).reshape(shape)

        accountant, total = self._accountant, ExactSum(take, shape, bound, np.zeros(0))
        cells = accountant.release(name, total, bound / PERSON, cost * accountant.remaining)
        return Table(cells, accountant.releases[-1].scale ** 2)

    def _share(self, part: Count, rest: Count) -> Estimate:
        return share(part, rest, self._z)

    def _by_class(self, table: Table, against: int) -> dict[Any, Estimate]:
        lines = enumerate(self._classes)
        return {name: self._share(table[k, 0], table[k, against]) for k, name in lines}


def _even_edges(spread: Table, signal: float) -> list[float]:
    """Round probabilities, which lie closest where there are many people of both classes.

    `signal` is the smaller class over a cell's noise. The noise on a sum of n spans grows as √n,
    and the pairs that tie in a span fall as 1/n, so n is about signal^⅔.
    """
    p = expit(_LOGITS[1:] - 0.5)
    people = np.maximum(spread.cells - math.sqrt(spread.variance), 0) + 1e-6
    mass = np.cumsum([0, *(people * np.sqrt(p * (1 - p)))])
    count = round(np.clip(max(signal, 0) ** (2 / 3), *_SPANS))
    edges = expit(np.interp(np.arange(1, count) / count, mass / mass[-1], _LOGITS))
    return sorted({round(t, 1 - math.floor(math.log10(min(t, 1 - t)))) for t in edges.tolist()})
