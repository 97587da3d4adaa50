"""A private `Encoding` of a table: each column's knots, common categories and weight.

It is refimpl's own, so this file is its definition. It is μ-GDP for adding or removing one person,
within the accountant's μ. The table's `Schema`, the declarations and the classes are public. Every
choice depends on those and on earlier releases alone. With c histograms in a release:

| release           | a row adds 1, in each histogram, to   | sensitivity | made                   |
|-------------------|---------------------------------------|-------------|------------------------|
| column kinds      | like a vector, unlike, or not numbers | 1           | if it may be vectors   |
| count             | the one bin                           | 1           | otherwise              |
| column sizes      | see `quantiles.py`                    | √c          | for undeclared columns |
| column quantiles  | see `quantiles.py`                    | √c          | for those with numbers |
| column categories | its category's hash, modulo 2¹⁴       | √c          | for those with any     |
| column numbers    | its whole number, among those listed  | √c          | if s is high           |
| column codes      | its class, and its common number      | √c          | for those with several |
| column relevance  | its class, and its part of the column | √c          | unless s is low        |

A person adds their rows' mean, in integers: see `cell_counts`. The shares follow from the signal
s = nμ/√columns, and leave over half of μ² to a fit. No category's name is released, and a hash
stands out only if many have it. The others share features, where the fit can still learn from them.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from refimpl.algorithms.quantiles import (
    SURE,
    Counted,
    Distribution,
    cost,
    release_distributions,
    release_histograms,
)
from refimpl.dispatch import Array
from refimpl.inputs.encoding import HASHES, LARGEST, Column, Encoding, even_shares
from refimpl.inputs.reading import FEW_NAMES, NARROW
from refimpl.inputs.tables import Name, Schema, as_table
from refimpl.mechanisms.releases import Accountant

# fmt: off
COUNT_SHARE  = 0.002
VOTE_SHARE   = 0.03          # of a second vote, if the first was close
ROUND_SHARE  = 10, 0.005     # of a histogram of every column: the first over s, plus the second
MOST_SHARES  = 0.12, 0.42, 0.04  # of one such round; of them all; of relevance for its classes
RAMPS        = 3.5, 16       # a column has √s over the first, and at most the second
TAILS        = 0.005, 0.2    # the least and the most people beyond an end knot
SHARED       = 8, 512        # features for a column's other categories, at least and at most
WEIGHED      = 100           # the signal from which relevance pays for itself
CODED        = 300           # the signal from which whole numbers are tried as codes
CODES        = 65536, 3, 256 # whole numbers to count, at most; common ones, at least and at most
ROUGH        = 0.25          # of what they say of the class: with more off a curve, they are codes
FLOOR        = 0.3           # of the mean relevance, for all: a column may matter beside others
VECTOR       = 1.5           # its relevance. A column that gives the class away has 1
PARTS        = 4, 64         # of a column, for its relevance: by number, and at most by category
FEW          = 4, 16         # entries, whose length says much: of any sign, and if none is negative
EVEN         = 0.4           # the least (Σ|x|)² / Σx² of a vector, an entry. A normal one has 0.64
LEVELS       = 255           # that sizes are rounded to. 128 of their squares add up exactly
TINY         = 30            # times smaller than a row's largest entry
# fmt: on


class _Classes(NamedTuple):
    """What a column is counted against. A numeric target is cut into thirds."""

    number: int
    cuts: Array | None

    @classmethod
    def of(cls, rows: Counted, target: Distribution | None) -> Self:
        if target is None:
            return cls(min(rows.classes, 256), None)
        return cls(3, target.quantiles([1 / 3, 2 / 3]))

    def within(self, parts: Array, y: Array) -> Array:
        """Each row's cell in a table of parts by classes."""
        if (cuts := self.cuts) is not None:
            y = np.searchsorted(cuts, y) + (y == cuts[1]) * (cuts[0] == cuts[1])
        return parts * self.number + (y.argmax(axis=1) if y.ndim == 2 else y) % self.number


def release_encoding(
    rows: Counted,
    accountant: Accountant,
    schema: Schema,
    declared: dict[Name, Column],
    may_be_vectors: bool = False,
) -> Encoding | None:
    """`rows` hold `Table`s or matrices, and `declared` comes from `declarations`.

    With `may_be_vectors`, it is None if the rows look like vectors.
    """
    if may_be_vectors:
        people, is_table = release_votes(rows, accountant)
        if not is_table:
            return None
    else:
        people = float(accountant.release("count", rows.count(), 1.0, COUNT_SHARE).sum())
    people, plain = max(people, accountant.scale(1.0, COUNT_SHARE)), schema.plain
    signal = people * accountant.mu / math.sqrt(len(plain) or 1)
    share = min(ROUND_SHARE[0] / signal + ROUND_SHARE[1], MOST_SHARES[0])
    noise = accountant.scale(math.sqrt(len(plain) or 1), share)
    ramps = math.sqrt(signal / math.sqrt(max(rows.classes - 1, 1))) / RAMPS[0]
    ramps = int(np.clip(ramps, 1, RAMPS[1]))

    is_mixed, is_numeric = 0 < len(plain) < len(schema.names), rows.classes == 1
    unknown = [j for j, name in enumerate(plain) if name not in declared]
    weighs = is_mixed or (len(unknown) > 0 and len(plain) > 1 and signal > WEIGHED)
    decodes = len(unknown) > 0 and signal > CODED
    # A numeric target is the column −1, since codes and relevance need classes.
    places = unknown + [-1] * ((weighs or decodes) and is_numeric)
    rounds = MOST_SHARES[1] / share - weighs - 2 * decodes
    found = release_numbers(rows, accountant, places, people, noise * (1 + is_mixed / 2), rounds)

    columns = {name: column.over_bounds(ramps) for name, column in declared.items()}
    columns |= {plain[j]: with_knots(plain[j], found[j], ramps, is_numeric) for j in unknown}
    for j, (hashes, shared) in release_categories(rows, accountant, found).items():
        columns[plain[j]] = replace(columns[plain[j]], hashes=hashes, shared=shared)
    classes = _Classes.of(rows, found.get(-1))
    if decodes:
        for j, codes in release_codes(rows, accountant, found, classes, share).items():
            columns[plain[j]] = replace(columns[plain[j]], categories=codes)
    if not weighs:
        ordered = [columns[name] for name in schema.names]
        return Encoding.weighted(ordered, even_shares(ordered))

    own = [columns[name] for name in plain]
    # Many classes leave few people in each cell.
    finer = max(share, min(share * math.sqrt(rows.classes / 2), MOST_SHARES[2]))
    noise = accountant.scale(math.sqrt(len(plain)), finer)
    relevance = release_relevance(rows, accountant, own, classes, people, noise, is_mixed)
    for column, value in zip(own, relevance, strict=True):
        if is_mixed and not value:  # its weight will be too small to learn rare categories
            columns[column.name] = replace(column, shared=min(column.shared, SHARED[0]))
    relevance += FLOOR * relevance.mean() + 0.01 / len(plain)
    shares = dict.fromkeys(schema.names, VECTOR) | dict(zip(plain, relevance, strict=True))
    return Encoding.weighted([columns[name] for name in shares], shares.values())


def release_votes(rows: Counted, accountant: Accountant) -> tuple[float, bool]:
    """The noisy number of people, and whether their rows are surely a table's."""

    def vote(share: float) -> Array:
        exact = rows.histogram(lambda x, _: kinds_of_row(as_table(x).numbers), 3)
        return accountant.release("column kinds", exact, 1.0, share)

    like, unlike, others = vote(share := COUNT_SHARE)
    if abs(like - unlike - others) < 1.5 * SURE * accountant.scale(1.0, share):
        like, unlike, others = vote(share := VOTE_SHARE)
    doubt = SURE * accountant.scale(1.0, share)
    return float(like + unlike + others), bool(others > doubt or unlike - like > doubt)


def kinds_of_row(x: Array) -> Array:
    """0 for a row that is like a vector, 1 for one that is not, and 2 if a cell is no number.

    It works in float32 and adds only integers, so that no other row changes how it rounds.
    """
    width = x.shape[1]
    if len(x) > (step := max(2**17 // width, 1)):  # so that a block stays in the cache
        return np.concatenate([kinds_of_row(x[i : i + step]) for i in range(0, len(x), step)])
    with np.errstate(all="ignore"):
        entries = np.ascontiguousarray(x.T, np.float32)
        peaks = (sizes := np.abs(entries)).max(axis=0)
        filled = np.sum(sizes > 0, axis=0, dtype=np.int32)

        def under(ratio: float) -> Array:
            return filled - np.sum(sizes >= peaks / ratio, axis=0, dtype=np.int32)

        unlike = 2 * under(TINY) >= np.maximum(filled, 1)
        if width < NARROW:
            levels = np.rint(sizes * (LEVELS / peaks))
            total, squares = levels.sum(axis=0), np.einsum("ij,ij->j", levels, levels)
            unlike |= total**2 < EVEN * filled * squares
            # Measurements, counts and ratings are positive. Pixels and activations have many zeros.
            is_dense = (4 * filled > 3 * width) & (width < FEW_NAMES)
            unlike |= (entries.min(axis=0) >= 0) & (is_dense | (width <= FEW[1]))
            if width < 2 * TINY:  # among more entries, one is tiny by chance
                unlike |= under(TINY * width) > 0
            is_unit = np.abs(squares * (peaks / LEVELS) ** 2 - 1) < 0.02
            unlike = (unlike | (width <= FEW[0])) & ~(is_unit & (filled > 1))
    return np.where(np.isnan(peaks), 2, unlike)


def release_numbers(
    rows: Counted,
    accountant: Accountant,
    places: list[int],
    people: float,
    noise: float,
    rounds: float,
) -> dict[int, Distribution]:
    """Of the plain columns at these places. What it leaves of `rounds` pays for the categories."""

    def read(x: Any, y: Array, i: int) -> tuple[Array, Array | int]:
        return (y, 0) if places[i] < 0 else as_table(x).column(places[i])

    if not places:
        return {}
    # The target's column takes its part of the share, and adds nothing to it.
    share = rounds * cost(accountant, max(len(places) - (-1 in places), 1), noise)
    found = release_distributions(
        rows, accountant, "column", read, len(places), people, share, rounds
    )
    return dict(zip(places, found, strict=True))


def with_knots(name: Name, found: Distribution, ramps: int, with_tails: bool) -> Column:
    """At even quantiles. A spike counts as one ramp's worth, or it would take them all."""
    column, masses = Column(name, empty=found.empty > 2 * found.noise), found.masses
    if not masses.any():
        return column
    least, greatest = found.quantiles([0.02, 0.98])
    is_spike = found.highs - found.lows <= (greatest - least) / 1000
    cap = max(masses.sum() - np.max(masses * is_spike), found.noise) / ramps
    found = found._replace(masses=np.where(is_spike, np.minimum(masses, cap), masses))
    tail = float(np.clip(2.5 * found.noise / found.masses.sum(), *TAILS))
    knots = np.unique(found.quantiles(np.linspace(tail, 1 - tail, ramps + 1)))
    if len(knots) == 1:  # it may be a flag whose other value is rare
        knots = np.unique([0.0, knots[0] or 1.0])
    elif with_tails and len(knots) > 2:  # a numeric target goes on rising there
        knots[[0, -1]] = np.clip(2 * knots[[0, -1]] - knots[[1, -2]], -LARGEST, LARGEST)
    return replace(column, knots=tuple(knots.tolist()))


def release_categories(
    rows: Counted, accountant: Accountant, found: dict[int, Distribution]
) -> dict[int, tuple[tuple[int, ...], int]]:
    """For each column with categories, its common hashes, and the features for all the others."""
    if not (sizes := {j: HASHES + 1 for j, own in found.items() if own.has_categories and j >= 0}):
        return {}

    def bins(x: Any, y: Array, j: int) -> Array:
        _, hashes = as_table(x).column(j)
        return np.where(hashes == 0, HASHES, hashes % HASHES).astype(np.int64)

    noise, features = found[min(sizes)].noise, {}
    counts = release_histograms(rows, accountant, "column categories", bins, sizes, noise)
    for j, own in counts.items():
        common = np.flatnonzero(own[:-1] > (SURE + 0.5) * noise)
        others = (found[j].categories - own[common].sum()) / noise
        is_whole = others < math.sqrt(len(common) + 1)
        shared = 1 if is_whole else int(np.clip(4 * others, *SHARED))
        features[j] = tuple(common.tolist()), shared
    return features


def release_codes(
    rows: Counted,
    accountant: Accountant,
    found: dict[int, Distribution],
    classes: _Classes,
    share: float,
) -> dict[int, tuple[str, ...]]:
    """The common whole numbers of each column in which the class does not follow their order.

    Ramps cannot learn from such codes. For ages or counts, a feature for each would only add noise.
    Each of the two releases takes at most `share`.
    """
    listed = {j: _whole_numbers(own) for j, own in found.items() if j >= 0}
    if not (tried := sum(len(own) >= CODES[1] for own in listed.values())):
        return {}
    noise = accountant.scale(math.sqrt(tried), share)

    def release(name: str, classes: _Classes) -> dict[int, Array]:
        def bins(x: Any, y: Array, j: int) -> Array:
            places = _places(as_table(x).column(j)[0], listed[j])
            return classes.within(places, y) if classes.number > 1 else places

        sizes = {j: classes.number * (len(v) + 1) for j, v in listed.items() if len(v) >= CODES[1]}
        if not sizes:
            return {}
        counts = release_histograms(rows, accountant, name, bins, sizes, noise)
        return {j: own.reshape(-1, classes.number)[:-1] for j, own in counts.items()}

    for j, counts in release("column numbers", _Classes(1, None)).items():
        # The more stand out together, the less each needs to, as in Benjamini and Hochberg's test.
        most = np.sort(counts[:, 0])[::-1][: CODES[2]]
        chance = np.sqrt(2 * np.log(len(counts) / np.arange(1, len(most) + 1))) + 0.5
        listed[j] = listed[j][counts[:, 0] >= most[most > chance * noise].min(initial=np.inf)]
    return {
        j: tuple(f"{code:.0f}" for code in listed[j])
        for j, table in release("column codes", classes).items()
        if _is_rough(table, noise)
    }


def _whole_numbers(found: Distribution) -> Array:
    """Those in the bins that stand out, in order; none if they are too many, or are not usual."""
    lows, highs = np.ceil(found.lows), np.floor(found.highs)
    live = (found.masses > 0) & (lows <= highs) & (np.abs(lows) < 2**53)
    if found.masses[live].sum() <= 0.8 * found.masses.sum():
        return np.zeros(0)
    if np.sum(highs[live] - lows[live] + 1) > CODES[0]:
        return np.zeros(0)
    return np.concatenate([*map(np.arange, lows[live], highs[live] + 1)]) + 0.0


def _places(numbers: Array, listed: Array) -> Array:
    """Of each in the list, or else its length. It is quicker to search the list's few runs."""
    starts = np.flatnonzero(np.diff(listed, prepend=-np.inf) > 1)
    runs = np.searchsorted(listed[starts[1:]], numbers, "right")
    places = numbers - (listed[starts] - starts)[runs]
    places = np.fmin(np.fmax(places, 0), len(listed) - 1).astype(np.int64)
    return np.where(listed[places] == numbers, places, len(listed))


def _is_rough(table: Array, noise: float) -> bool:
    """Whether a curve of low degree through the classes' rates surely leaves much unexplained."""
    people = np.maximum(table.sum(axis=1, keepdims=True), noise)
    apart = table - people * table.sum(axis=0) / people.sum()
    powers = np.vander(np.linspace(-1, 1, len(table)), min(len(table) // 3, 3) + 1)
    curves, _ = np.linalg.qr(people * powers)
    off = np.sum((apart - curves @ (curves.T @ apart)) ** 2)
    variances = (noise**2 + people / table.shape[1]).repeat(table.shape[1] - 1)
    chance = variances.sum() + (SURE - 1) * math.sqrt(2 * np.sum(variances**2))
    return bool(off - chance > ROUGH * (np.sum(apart**2) - chance) > 0)


def release_relevance(
    rows: Counted,
    accountant: Accountant,
    columns: list[Column],
    classes: _Classes,
    people: float,
    noise: float,
    wary: bool,
) -> Array:
    """For each plain column, from 0 to 1: about the size of the weights that it will need.

    The noise in a logit is least if the columns divide a row's squared norm in this proportion.
    Beside a vector it is `wary`: a column that stood out by chance would take much from the vector.
    """
    edges = [_inner_edges(column.knots) for column in columns]
    sizes = {
        j: classes.number * (len(edges[j]) + 1 + min(column.indicators, PARTS[1]))
        for j, column in enumerate(columns)
    }

    def bins(x: Any, y: Array, j: int) -> Array:
        numbers, hashes = as_table(x).column(j)
        parts: Array = np.searchsorted(edges[j], numbers, "right")
        if columns[j].indicators:
            marked = columns[j].indicator(numbers, hashes)
            parts = np.where(marked < 0, parts, len(edges[j]) + 1 + marked % PARTS[1])
        return classes.within(parts, y)

    counts = release_histograms(rows, accountant, "column relevance", bins, sizes, noise)
    tables = [own.reshape(-1, classes.number) for own in counts.values()]
    members = np.average([t.sum(axis=0) for t in tables], 0, [1 / len(t) for t in tables])
    rates = np.maximum(members, noise) / np.maximum(members, noise).sum()
    most = people**2 * max(np.sum((np.diag(rates) - np.outer(rates, rates)) ** 2), 1e-6)

    def dependence(table: Array) -> float:
        """A lower bound on how far it is from independence, over the most that it could be."""
        parts = np.maximum(table.sum(axis=1), 0)
        apart = table - np.outer(table.sum(axis=1), rates)
        apart -= np.outer(parts / max(parts.sum(), 1), apart.sum(axis=0))
        variance = noise**2 + people / table.size
        chance = variance * (table.size + (SURE if wary else SURE - 1) * math.sqrt(2 * table.size))
        spread = parts.sum() ** 2 / max(np.sum(parts**2), 1)  # in effect, the number of parts
        return float(max(np.sum(apart**2) - chance, 0) / most * max(spread / PARTS[0], 1))

    return np.sqrt(np.minimum([dependence(table) for table in tables], 1))


def _inner_edges(knots: tuple[float, ...]) -> Array:
    if not knots:
        return np.zeros(0)
    return np.interp(np.arange(1, PARTS[0]) / PARTS[0], np.linspace(0, 1, len(knots)), knots)
