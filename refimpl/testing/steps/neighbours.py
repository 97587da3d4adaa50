"""Where the searches look: random neighbouring batches, changes to good ones, and plainer ones."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from refimpl import checks
from refimpl.dispatch import Array
from refimpl.testing.steps.records import Batch, Domain, Field, Pair, join, pair_of, take

Fails: TypeAlias = Callable[[Pair], bool]

_DIFFERING = {"add_remove": 1, "replace": 2}
# Batches are padded and split at such sizes.
_ROUND_SIZES = (16, 32, 64, 128, 10, 100, 256, 12, 20, 24, 48, 50, 200, 500, 512, 1000, 1024)
_MOST_ENTRIES = 2**20
"""In a batch, unless 65 records hold more."""
_MAGNIFIED = 63
"""A magnified batch has that many more records than the smallest neighbour."""


class Neighbours:
    def __init__(
        self,
        record: Any,
        neighbours: str,
        min_records: int,
        max_records: int | None,
        seed: int,
        few: int | None,
    ) -> None:
        """Where each new shape costs a compilation, `few` is the number of small sizes to try."""
        fields = (record,) if isinstance(record, Field) else record
        if not isinstance(fields, tuple | list) or {type(field) for field in fields} != {Field}:
            raise TypeError(f"record must be a tuple of one Field or more, not {record!r}")
        if not isinstance(neighbours, str) or neighbours not in _DIFFERING:
            raise ValueError(f"neighbours must be 'add_remove' or 'replace', not {neighbours!r}")
        self.fields, self.differing = tuple(fields), _DIFFERING[neighbours]
        self.domains = [Domain(field) for field in fields]
        self.corners = self._record(lambda d: d.ordinary[0]), self._record(lambda d: d.ordinary[1])
        self.seed = checks.integer("seed", seed, minimum=0)
        self.rng = np.random.default_rng(self.seed)

        # A pair's size is the number of records that its batches share.
        self.least = max(checks.integer("min_records", min_records, 0) + 1 - self.differing, 0)
        if max_records is None:
            entries = sum(math.prod(field.shape) for field in fields)
            self.most = self.least + min(max(_MOST_ENTRIES // entries, 64), 1024)
        else:
            self.most = checks.integer("max_records", max_records, self.least + 1) - 1
        self.small = list(range(self.least, min(self.least + (few or 9) - 1, self.most) + 1))
        self.middling = range(
            self.small[-1] + 1, 0 if few else min(self.least + 130, self.most) + 1
        )
        self.grown = min(self.least + _MAGNIFIED, self.most)
        self.top = self.grown if few and max_records is None else self.most
        """The size of the largest extreme batches."""
        large = [size - less for size in _ROUND_SIZES[: few and (few - 1) // 2] for less in (0, 1)]
        large = [*large, self.top if max_records else self.grown]
        self.large = [size for size in dict.fromkeys(large) if self.small[-1] < size <= self.most]
        self.opening = self.small[:1] * 3 + self.small[:2] * 2 + self.small
        """The first sizes. Small batches show most faults best, and a slow search sees few."""

    def given(self, pair: Any) -> Pair:
        """A caller's own two batches."""
        try:
            batch, neighbour = (
                tuple(
                    np.array(values, domain.host_dtype).reshape(len(values), *domain.shape)
                    for values, domain in zip(side, self.domains, strict=True)
                )
                for side in pair
            )
            return pair_of(batch, neighbour, self.differing)
        except (TypeError, ValueError, IndexError) as error:
            change = "added" if self.differing == 1 else "replaced"
            raise ValueError(
                "pair must be two batches, each with an array for each field, that are the same "
                f"but for one {change} record ({error})"
            ) from None

    def pairs(self, every_size: bool) -> Iterator[Pair]:
        """Endless random pairs. The small and the round sizes come first, and perhaps the rest."""
        yield from map(self._pair, self.opening)
        for size in self.large + [*self.middling] * 2 * every_size:
            yield self._pair(size)
            yield self._pair(self._size())
        while True:
            yield self._pair(self._size())

    def _record(self, value: Callable[[Domain], Any]) -> Batch:
        return tuple(d.nearest(np.broadcast_to(value(d), (1, *d.shape))) for d in self.domains)

    def walk(self, start: Batch, end: Batch, length: int) -> list[Pair]:
        """Each pair begins where the last ends, with one more copy of `end` than before.

        It is added to the batch, or replaces a copy of `start`.
        """
        if self.differing == 1:
            sizes = range(self.least, min(self.least + length, self.most + 1))
            return [Pair(take(end, [0] * (size + 1)), 1, size) for size in sizes]
        size, both = min(self.least + length - 1, self.top), join(end, start)
        counts = range(min(length, size + 1))
        return [Pair(take(both, [0, 1] + [0] * k + [1] * (size - k)), 2, k) for k in counts]

    def among(self, own: Batch, others: Batch, shared: int) -> Pair:
        """`own` is the record that differs, and all the rest are copies of `others`."""
        rows = join(own, take(others, [0] * (self.differing - 1 + shared)))
        return Pair(rows, self.differing, shared)

    def extremes(self, shared: int) -> Iterator[Pair]:
        """All records equal, but perhaps for the one that differs: at a corner, zero or inside."""

        def distinct(*records: Batch) -> list[Batch]:
            return list({b"".join(map(bytes, each)): each for each in records}.values())

        record, (low, high) = self._record, self.corners
        middle = record(lambda d: d.limits[0] / 2 + d.limits[1] / 2 if d.is_bounded else 1)
        specials = [
            record(lambda d, k=k: d.specials[k % len(d.specials)] if d.specials else 0)  # type: ignore[misc]
            for k in range(max(len(domain.specials) for domain in self.domains))
        ]
        for others in distinct(low, high, record(lambda d: 0), middle, *specials):
            for own in distinct(low, high, *specials):
                yield self.among(own, others, shared)

    def copies(self, pair: Pair) -> int:
        """How often the record that differs stands in the magnified pair."""
        return max(self.grown + 1 - pair.shared * (self.differing == 1), 1)

    def magnified(self, pair: Pair) -> tuple[Batch, Batch]:
        """Batches that differ in many copies of the record, and move a sum as much further."""
        return (pair if self.differing == 1 else pair.keeping(np.arange(0))).batches(
            self.copies(pair)
        )

    def changed(self, pair: Pair) -> Pair:
        """A pair that is like this one."""
        rng, size = self.rng, len(pair.rows[0])
        move = rng.random()
        if move < 0.1 and pair.shared:
            return pair.keeping(np.sort(rng.integers(pair.shared, size=self._size())))
        if move < 0.15:
            return pair._replace(position=int(rng.integers(pair.shared + 1)))
        if move < 0.2:
            order = np.arange(size)
            order[rng.integers(size)] = rng.integers(size)
            return pair._replace(rows=take(pair.rows, order))
        index = int(rng.integers(len(self.domains)))
        domain, values = self.domains[index], pair.rows[index].astype(np.float64)
        differing, anyone = int(rng.integers(pair.differing)), int(rng.integers(size))
        choices = [slice(differing, differing + 1)] * 3 + [slice(anyone, anyone + 1), slice(None)]
        rows = self._one_of(choices + [slice(pair.differing, None)] * bool(pair.shared))
        values[rows] = self._altered(domain, values[rows])
        return pair.with_field(index, domain.nearest(values))

    def near_overflow(self, pair: Pair) -> Pair | None:
        """With one record scaled towards its dtype's limit, if a field allows that."""
        open_ended = [i for i, d in enumerate(self.domains) if d.precision and not d.is_bounded]
        if not open_ended:
            return None
        index = self._one_of(open_ended)
        domain, values = self.domains[index], pair.rows[index].astype(np.float64)
        # The cap leaves room for the inverse of a norm to be a normal number.
        cap = float(np.max(np.abs(domain.limits[1] / 2 - domain.limits[0] / 2))) ** 0.9
        peak = math.exp(self.rng.uniform(*sorted(np.log([domain.huge, cap]))))
        values[0] = values[0] / _peak(values[0]) * peak
        return pair.with_field(index, domain.nearest(values, extreme=True))

    def _one_of(self, choices: Any) -> Any:
        return choices[self.rng.integers(len(choices))]

    def _size(self) -> int:
        kind = self.rng.random()
        if kind < 0.3:
            return int(self._one_of(self.small[:2]))
        if kind < 0.7 or not self.large:
            return int(self._one_of(self.small))
        if kind < 0.85 and self.middling:
            return int(self._one_of(self.middling))
        return int(self.large[int(len(self.large) * self.rng.random() ** 2)])

    def _pair(self, shared: int) -> Pair:
        rng = self.rng
        others = self._records(shared)
        first = self._related(others) if shared and rng.random() < 0.3 else self._records(1)
        rows = [first, others]
        if self.differing == 2:
            like = self._one_of([first, others]) if shared else first
            rows.insert(1, self._related(like) if rng.random() < 0.6 else self._records(1))
        position = self._one_of([0, shared, int(rng.integers(shared + 1))])
        return Pair(join(*rows), self.differing, position)

    def _records(self, count: int) -> Batch:
        """Repeats of one record or of two, or records of one kind or of several."""

        def alike(count: int) -> Batch:
            return tuple(domain.nearest(self._values(domain, count)) for domain in self.domains)

        kind = self.rng.random()
        if count < 2 or kind < 0.3:
            return alike(count)
        if kind < 0.55:
            return take(alike(1), [0] * count)
        if kind < 0.75:
            one = alike(1)
            two = join(one, self._related(one) if self.rng.random() < 0.5 else alike(1))
            split = self._one_of([1, count // 2, count // 2, count - 1])
            order = (np.arange(count) >= split).astype(int)
            return take(two, self._one_of([order, self.rng.permutation(order)]))
        mixed = join(*(alike(count // 3 + 1) for _ in range(3)))
        return take(mixed, self.rng.permutation(len(mixed[0]))[:count])

    def _related(self, batch: Batch) -> Batch:
        """One of these records, with each field the same, opposite or new."""
        fields = []
        record = take(batch, [self.rng.integers(len(batch[0]))])
        for domain, values in zip(self.domains, record, strict=True):
            if (kind := self.rng.random()) < 0.5:
                values = _opposite(domain, values.astype(np.float64))
            elif kind < 0.65:
                values = self._values(domain, 1)
            fields.append(domain.nearest(values))
        return tuple(fields)

    def _values(self, domain: Domain, count: int) -> Array:
        """`count` arrays of one kind. They may lie outside the field."""
        rng, (low, high) = self.rng, domain.ordinary
        full = (count, *domain.shape)
        # An axis of length 1 is repeated, as when all of a sequence's tokens are the same.
        repeats = rng.random() < 0.3
        shape = (count, *(1 if repeats and rng.random() < 0.6 else n for n in domain.shape))
        zero = np.clip(0, low, high)
        if not domain.is_bounded or rng.random() < 0.15:
            reach = float(np.max(high / 2 - low / 2)) if domain.is_bounded else 1.0
            exponent = self._one_of([0, *rng.uniform([-2, -1, 0, -8], [1, 3, 6, 6])])
            scale = reach * 10.0 ** (-abs(exponent) if domain.is_bounded else exponent)
            scale = 2.0 ** round(math.log2(scale)) if scale and rng.random() < 0.5 else scale
            low, high = np.maximum(low, zero - scale), np.minimum(high, zero + scale)

        kind = rng.random()
        if kind < 0.08:
            values = zero
        elif kind < 0.3:
            values = self._one_of([low, high])
        elif kind < 0.48:
            values = np.where(rng.random(shape) < 0.5, low, high)
        elif kind < 0.72:  # one entry or slice, or all from there on, against the rest
            entries = math.prod(shape[1:])
            place = np.arange(entries) - rng.integers(entries, size=(count, 1))
            hot = place == 0 if rng.random() < 0.65 else place >= 0
            ends = self._one_of([(low, zero), (high, zero), (high, zero), (low, high), (high, low)])
            values = np.where(hot.reshape(shape), *ends)
        elif kind < 0.85 or domain.precision is None:
            margin = 0 if domain.precision else 0.5
            share = rng.random(shape)
            values = (low - margin) * (1 - share) + (high + margin) * share
        else:
            normal = rng.normal(size=shape)
            if rng.random() < 0.5:
                normal /= np.sqrt((normal**2).sum(tuple(range(1, len(shape))), keepdims=True))
            values = zero + normal * np.maximum(high - zero, zero - low)
        if domain.specials and rng.random() < 0.2:
            share = self._one_of([1, 0.5, 1 / math.prod(full)])
            values = np.where(rng.random(full) < share, self._one_of(domain.specials), values)
        return np.broadcast_to(values, full)

    def _altered(self, domain: Domain, values: Array) -> Array:
        rng, kind = self.rng, self.rng.integers(8)
        if kind == 0:
            return self._values(domain, self._one_of([1, len(values)]))
        if kind == 1:
            return _opposite(domain, values)
        if kind in (2, 3):
            return values * 2.0 ** (rng.normal() * self._one_of([0.1, 1, 4]))
        if kind == 4:
            axis = rng.integers(values.ndim)
            return np.take(values, [rng.integers(values.shape[axis])], axis)
        size = _peak(values)
        if kind == 5:
            return values + rng.normal(size=values.shape) * size * 10 ** rng.uniform(-3, 0)
        chosen = rng.random(domain.shape) < self._one_of([0.5, 1 / math.prod(domain.shape)])
        new = [0.0, size, -size, -values, self._values(domain, 1)]
        return np.where(chosen, self._one_of(new), values)

    def smaller(self, pair: Pair, fails: Fails) -> Pair:
        """Drop runs of shared records, from all of them down to one at a time."""
        length = pair.shared - self.least
        while length > 0:
            start = 0
            while start + length <= pair.shared and pair.shared - length >= self.least:
                kept = np.delete(np.arange(pair.shared), slice(start, start + length))
                if fails(candidate := pair.keeping(kept)):
                    pair = candidate
                else:
                    # A fault that needs this very size would otherwise cost a call for each record.
                    start += max(length, pair.shared // 8)
            length //= 2
        last = pair._replace(position=pair.shared)
        return last if pair.position != pair.shared and fails(last) else pair

    def plainer(self, pair: Pair, fails: Fails) -> Pair:
        """Try zeros, repeats and round numbers: in all records, in the shared ones, and singly."""
        groups = [slice(None)] + [slice(pair.differing, None)] * bool(pair.shared)
        groups += [slice(row, row + 1) for row in range(min(len(pair.rows[0]), 6))]
        for rows, index, way in itertools.product(groups, range(len(self.domains)), range(4)):
            for values in _plainer(pair.rows[index][rows].astype(np.float64))[way]:
                edited = pair.rows[index].copy()
                edited[rows] = self.domains[index].nearest(values, extreme=True)
                if np.array_equal(edited, pair.rows[index], equal_nan=True):
                    break
                if fails(candidate := pair.with_field(index, edited)):
                    pair = candidate
                    break
        return pair


def _plainer(values: Array) -> list[list[Array]]:
    """Four ways, with the boldest try of each first: zeros, repeats, smaller, and rounder."""
    peak = _peak(values)
    first = -int(np.clip(np.floor(np.log10(peak)), -300, 300))
    return [
        [np.zeros_like(values)],
        [values[:1]],
        [values / peak * size for size in (1, 10, 100, 1e4, 1e6) if size < peak],
        [np.round(values, first + digits) for digits in (0, 1, 3)],
    ]


def _peak(values: Array) -> float:
    return float(np.abs(values).max(initial=0, where=np.isfinite(values))) or 1.0


def _opposite(domain: Domain, values: Array) -> Array:
    return domain.limits[0] + (domain.limits[1] - values) if domain.is_bounded else -values
