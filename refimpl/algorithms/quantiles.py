"""Private quantiles of numbers on any scale, from noisy histograms that zoom in.

It is refimpl's own, so this file is its definition. Floats are ordered as their bits are, so equal
steps in the bits are geometric across powers of two and even within one. Each round is a release:

| round  | the bins of a column                                                | columns in it     |
|--------|---------------------------------------------------------------------|-------------------|
| first  | zero, each sign and power of four, no number, a category            | all               |
| second | equal parts of the bins that stand out, and each part's first value | those with any    |
| later  | the same, within a bin that still holds much of its column          | those with such   |

A row adds 1 to one bin of each column, and a person their rows' mean. So with c columns the
sensitivity is √c. The number of columns is public, and the bins follow from earlier releases. The
noise has one scale throughout, so a round with fewer columns costs less. All else is
post-processing. A part's first value has a bin of its own, since whole numbers pile up there.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from refimpl.algorithms.rows import Cells
from refimpl.dispatch import Array
from refimpl.inputs.encoding import LARGEST
from refimpl.mechanisms.exact_sum import ExactSum
from refimpl.mechanisms.releases import Accountant

# fmt: off
SURE, LIKELY = 4.0, 1.5  # noise scales: a count that stands out alone, and next to one that does
PARTS        = 4, 64     # that a bin is cut into
SPARSE       = 0.3       # noise scales a bin: with less, a run at either end is taken to be empty
HEAVY        = 0.3       # of the values that are in no spike: a bin with more is cut again
ROUNDS       = 8
# fmt: on

Read: TypeAlias = Callable[[Any, Array, int], tuple[Array, Array | int]]
"""`read(x, y, j)`: column j as float64, and its categories' hashes, as `Table.column` has them."""
Bins: TypeAlias = Callable[[Any, Array, int], Array]
"""`bins(x, y, j)`: each row's bin in the histogram j, from that row alone."""


class Counted(Protocol):
    """As much of `Rows` as counting takes."""

    classes: int

    def count(self) -> ExactSum: ...
    def histogram(self, cells: Cells, size: int, most: int = 1) -> ExactSum: ...


class Distribution(NamedTuple):
    """Noisy counts of people. Bin i holds the numbers from edge i up to edge i + 1."""

    edges: Array
    """As `ranks` gives them."""
    masses: Array
    noise: float
    empty: float
    categories: float

    @property
    def has_categories(self) -> bool:
        return self.categories > 3 * self.noise

    @property
    def lows(self) -> Array:
        return _values(self.edges[:-1])

    @property
    def highs(self) -> Array:
        return _values(self.edges[1:] - 1)

    def quantiles(self, levels: Any) -> Array:
        """They are 0 if no number stood out."""
        if not (live := self.masses > 0).any():
            return np.zeros(np.shape(levels))
        masses, lows, highs = self.masses[live], self.lows[live], self.highs[live]
        above = np.cumsum(masses)
        wanted = np.asarray(levels) * above[-1]
        i = np.minimum(np.searchsorted(above, wanted), len(above) - 1)
        return highs[i] - (highs - lows)[i] * np.clip((above[i] - wanted) / masses[i], 0, 1)


def release_histograms(
    rows: Counted,
    accountant: Accountant,
    name: str,
    bins: Bins,
    sizes: dict[int, int],
    noise: float,
) -> dict[int, Array]:
    """For each j of `sizes` a histogram of that many bins, with noise of this scale."""
    starts = np.cumsum([0, *sizes.values()])

    def cells(x: Any, y: Array) -> Array:
        # Each histogram has cells of its own, whatever `bins` says.
        own = [np.clip(bins(x, y, j), 0, size - 1) for j, size in sizes.items()]
        return (np.stack(own) + starts[:-1, None]).T

    exact = rows.histogram(cells, int(starts[-1]), len(sizes))
    counts = accountant.release(name, exact, len(sizes) ** 0.5, cost(accountant, len(sizes), noise))
    return dict(zip(sizes, np.split(counts, starts[1:-1]), strict=True))


def cost(accountant: Accountant, histograms: int, noise: float) -> float:
    """The share of μ² that they take."""
    return histograms / (accountant.mu * noise) ** 2


def release_distributions(
    rows: Counted,
    accountant: Accountant,
    name: str,
    read: Read,
    columns: int,
    people: float,
    share: float,
    rounds: float = 4,
) -> list[Distribution]:
    """It spends at most `share`, which pays for so many `rounds` over all the columns."""
    noise, left = accountant.scale(columns**0.5, share / rounds), rounds * columns - columns
    size = len(_FIRST_EDGES) - 1

    def first_bins(x: Any, y: Array, j: int) -> Array:
        numbers, hashes = read(x, y, j)
        return np.where(np.isnan(numbers), size + (hashes != 0), _bins(numbers, _FIRST_EDGES))

    sizes = dict.fromkeys(range(columns), size + 2)
    first = release_histograms(rows, accountant, f"{name} sizes", first_bins, sizes, noise)
    found = [_from_first(counts, noise, people) for counts in first.values()]
    left -= sum(own.has_categories for own in found)  # for the caller to count them
    for number in range(1, ROUNDS):
        wanted = [(j, cut) for j in sizes if (cut := _cuts(found[j], number))]
        if not (cuts := dict(wanted[: max(int(left), 0)])):
            break
        left -= len(cuts)
        edges = {j: np.unique(np.concatenate([found[j].edges, *cuts[j].values()])) for j in cuts}

        def bins(x: Any, y: Array, j: int, edges: dict[int, Array] = edges) -> Array:
            numbers, _ = read(x, y, j)
            return np.where(np.isnan(numbers), len(edges[j]) - 1, _bins(numbers, edges[j]))

        sizes = {j: len(edges[j]) for j in cuts}
        finer = release_histograms(rows, accountant, f"{name} quantiles", bins, sizes, noise)
        for j, counts in finer.items():
            found[j] = _refined(found[j], [*cuts[j]], edges[j], counts)
    return found


def ranks(values: Array) -> Array:
    """Integers in the floats' order, with 1 between neighbours."""
    values = np.clip(values, -LARGEST, LARGEST, dtype=np.float64)
    bits = np.abs(values).view(np.int64)
    return np.where(values < 0, -bits, bits)


def _values(ranks: Array) -> Array:
    return np.sign(ranks) * np.abs(ranks).view(np.float64)


def _bins(numbers: Array, edges: Array) -> Array:
    return np.searchsorted(_values(edges[1:-1]), numbers, "right")


_POWERS = 2.0 ** np.r_[-1022, -296, -104, -56, -40:65:2, 80, 128, 320]
_FIRST_EDGES = ranks(np.r_[-LARGEST, -_POWERS[::-1], 0, 5e-324, _POWERS, LARGEST])


def _from_first(counts: Array, noise: float, people: float) -> Distribution:
    """Numbers come in runs of bins, and often with both signs."""
    counts, (empty, categories) = counts[:-2], counts[-2:].tolist()
    kept = counts > SURE * noise
    if max(empty, 0) + max(categories, 0) + counts[kept].sum() < people / 2:
        # With few people none may stand out, so take the likeliest place.
        near = np.convolve(counts + counts[::-1] / 2, [0.7, 1, 0.7], "same")
        kept[np.argmax(near + counts)] = True
    for _ in range(8):
        near = np.convolve(kept, [1, 1, 1], "same") + kept[::-1]
        kept |= (near > 0) & (counts > LIKELY * noise)
    return Distribution(_FIRST_EDGES, np.maximum(counts, 0) * kept, noise, empty, categories)


def _cuts(found: Distribution, number: int) -> dict[int, Array]:
    """For each bin that is worth cutting in this round, its new edges."""
    masses = found.masses * (np.diff(found.edges) > 1)
    if number > 1 and masses.max() < max(HEAVY * masses.sum(), 2 * SURE * found.noise):
        return {}
    cuts = {}
    for i in np.flatnonzero(masses).tolist():
        low, high = int(found.edges[i]) & ~1, int(found.edges[i + 1])
        is_far = number > 1 and masses[i] > 0.8 * masses.sum()  # from zero, as timestamps are
        parts = np.clip(masses[i] / found.noise * 0.6, *PARTS) * (4 if is_far else 1)
        parts = 2 ** int(math.log2(parts))
        if number == 1 or masses[i] > max(SURE * found.noise, masses.sum() / PARTS[1]):
            firsts = np.arange(parts) * max((high - low) // parts, 1) + low
            cuts[i] = np.clip([firsts, firsts + 1], found.edges[i], high).ravel()
    return cuts


def _refined(found: Distribution, cut: Sequence[int], edges: Array, counts: Array) -> Distribution:
    places: Array = np.searchsorted(edges, found.edges)
    masses = np.zeros(len(edges) - 1)
    masses[places[:-1]] = found.masses
    expected = np.repeat(found.masses / np.diff(places), np.diff(places)) / found.noise
    for i in cut:
        own = np.arange(places[i], places[i + 1])
        # Most columns have whole numbers alone, or none. The other kind of bin adds only noise.
        kinds = [own[np.diff(edges)[own] == 1], own[np.diff(edges)[own] > 1]]
        lesser = min(kinds, key=lambda kind: counts[kind].sum())
        scaled = counts[lesser] / found.noise
        is_noise = scaled.sum() < 2 * math.sqrt(len(lesser)) and scaled.max(initial=0) < SURE
        if is_noise and len(lesser) < len(own):
            expected[own] *= len(own) / (len(own) - len(lesser))
            expected[lesser] = 0
    live = np.flatnonzero(expected)
    seen, least = counts[live] / found.noise, np.minimum(expected[live] / 3, SPARSE)
    inside = live[_empty_run(seen, least) : len(live) - _empty_run(seen[::-1], least[::-1])]
    inside = inside if len(inside) else live
    masses[: inside[0]] = masses[inside[-1] + 1 :] = 0
    for i in cut:
        masses[places[i]] = 0
        if len(own := inside[(places[i] <= inside) & (inside < places[i + 1])]):
            total = (found.masses[i] * len(own) + counts[own].sum()) / (len(own) + 1)
            # As far as noise explains how the parts differ, they are taken to be equal.
            trust = 1 - found.noise**2 / max(np.var(counts[own]), 1.1 * found.noise**2)
            masses[own] = _projected(trust**0.5 * counts[own], max(total, found.masses[i] / 2))
    return found._replace(edges=edges, masses=masses)


def _empty_run(counts: Array, least: Array) -> int:
    """How many of the first bins are likelier to be empty than to hold twice `least` each. Both are
    in noise scales.
    """
    stop = np.argmax(np.append(counts, np.inf) > SURE)
    totals, wanted = (np.cumsum(np.append(0, part[:stop])) for part in (counts, least))
    may_be_noise = totals <= LIKELY * np.sqrt(np.arange(stop + 1))
    return int(np.argmin(np.where(may_be_noise, totals - wanted, np.inf)))


def _projected(counts: Array, total: float) -> Array:
    """The nearest counts that are not negative and have this sum. Most that were noise become 0."""
    excess = (np.cumsum(np.sort(counts)[::-1]) - total) / np.arange(1, len(counts) + 1)
    return np.maximum(counts - excess.max(), 0)
