"""The search for neighbouring batches on which a deterministic function moves too far."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from refimpl import checks
from refimpl.dispatch import Array
from refimpl.testing.report import Report
from refimpl.testing.steps.neighbours import Neighbours
from refimpl.testing.steps.outputs import Broke, Output
from refimpl.testing.steps.records import Batch, Field, Pair
from refimpl.testing.steps.search import RETURNS, OutOfTime, Search
from refimpl.testing.time_limit import DEFAULT_SECONDS

_CLAIM = "one_record_moves_it_at_most_the_bound"
_REPEATS = "is_deterministic"
_EPISODE = 250
"""A climb starts afresh after this many pairs, so that no one plateau takes them all."""
_FLOAT32 = 2.0**-24
_COARSE = 0.25
"""In bounds. If every allowance for rounding is above it, the search is inconclusive."""


def check_sensitivity(
    f: Callable[..., Any],
    record: Sequence[Field],
    bound: float,
    *,
    neighbours: str = "add_remove",
    norm: float = 2,
    backend: str = "numpy",
    device: str = "cpu",
    min_records: int = 1,
    max_records: int | None = None,
    seed: int = 0,
    examples: int = 5000,
    seconds: float = 60,
    timeout: float = DEFAULT_SECONDS,
    pair: Any = None,
) -> Report:
    """Look for neighbouring batches on which `f` differs by more than `bound`.

    A failure holds the shrunk pair as the `inputs` `"batch"` and `"neighbour"`. The report is
    `safe` only if all the `examples` were tried, they held each of the smallest sizes, and the
    allowance for rounding was at most a quarter of the bound.

    Parameters
    ----------
    f
        A deterministic function with one argument for each field, which holds the records along
        its first axis. It returns a number, an array, or dicts, lists and tuples of them.
    record
        A tuple of `Field`, which says what a record may hold.
    bound, norm
        The claimed sensitivity, in this norm over all of the output: 1, 2, `math.inf` or between.
    neighbours
        `"add_remove"` if one batch has a record more, or `"replace"` if one record differs.
    backend, device
        Of the arrays that `f` is handed.
    min_records, max_records
        The sizes of batch that `f` accepts. By default they reach from 1 to between 65 and
        1,025, as the size of a record allows.
    seed, examples, seconds
        The search tries extreme batches, and then `examples` pairs drawn from `seed`: at least 16
        for a verdict of safe. If `seconds` pass first, the report is inconclusive. A call that is
        running then is not cut short.
    timeout
        The seconds after which one call counts as a hang.
    pair
        Two batches to check in place of a search, such as a failure's.

    Examples
    --------
    >>> from refimpl.testing import Field, check_sensitivity
    >>> record = (Field((2,), -1, 1),)
    >>> report = check_sensitivity(lambda x: x.sum(axis=0), record, bound=1)
    >>> report.safe, round(report.failures[0].found, 2)
    (False, 1.41)
    """
    bound, seconds = checks.non_negative("bound", bound), checks.positive("seconds", seconds)
    norm = math.inf if norm == math.inf else checks.positive("norm", norm)
    if norm < 1:
        raise ValueError(f"norm must be at least 1, not {norm}")
    examples = checks.integer("examples", examples, minimum=1)
    few = 9 if backend == "jax" else None
    space = Neighbours(record, neighbours, min_records, max_records, seed, few)
    settings = {"neighbours": neighbours, "backend": backend, "device": device, "timeout": timeout}
    search = _Sensitivity(f, space, examples, seconds, bound=bound, norm=norm, **settings)
    return search.report(pair)


class _Move(NamedTuple):
    distance: float
    """Infinite between outputs of unlike forms."""
    tolerance: float
    outputs: tuple[Output, Output]


class _Sensitivity(Search):
    name, subject, claim = "check_sensitivity", "sensitivity", _CLAIM

    def __init__(
        self, f: Callable[..., Any], space: Neighbours, examples: int, seconds: float, **given: Any
    ) -> None:
        super().__init__(f, space, **given)
        self.bound: float = given["bound"]
        self.norm, self.examples, self.seconds = given["norm"], examples, seconds
        self.compared, self.drawn, self.largest, self.farthest = 0, 0, 0, 0.0
        self.tried, self.fewest = 0, len(space.opening)
        self.finest = math.inf
        """The least allowance for rounding on a pair that moved the output."""

    def look(self, given: Pair | None) -> None:
        self.end = time.monotonic() + self.seconds
        try:
            self._climb(self.examples) if given is None else self._examine(given)
        except OutOfTime:
            fewer = f", or lower examples to {self.tried:,}" if self.tried >= self.fewest else ""
            done = f"{self.tried:,} of {self.examples:,} pairs"
            self.unjudged = self.unjudged or f"time ran out after {done}; raise seconds{fewer}"
        if _CLAIM in self.failures and given is None:
            with suppress(OutOfTime):
                self._sharpen(min(self.examples, 400))
        self.unjudged = self.unjudged or self._doubt(searched=given is None)
        if self.compared and given is None:
            self.power = "It would have found any excess beyond rounding on these pairs"
            if self.drawn > 6:  # the draws are independent, so all miss with a chance below e⁻³
                often = f"one in {self.drawn // 3:,} of its random pairs"
                self.power += f", and, 19 times in 20, a fault that shows on {often}"
            self.power += "."
        elif self.compared:
            self.power = "It would have found any excess beyond rounding, on this pair alone."
        if self.power and self.bound and self.finest < math.inf:
            self.power += (
                f" Rounding hides {100 * self.finest / self.bound:.2g} % of the bound or more."
            )

    def _doubt(self, searched: bool) -> str:
        if not self.compared:
            return "no two outputs could be compared"
        if 0 < _COARSE * self.bound < self.finest < np.inf:
            return (
                f"rounding could explain an excess of {self.finest / self.bound:.3g} times the "
                "bound; test smaller batches or a finer dtype, and leave any large offset out"
            )
        if searched and self.examples < self.fewest:
            return f"it takes examples={self.fewest} to try each of the smallest sizes"
        return ""

    def effort(self) -> str:
        return (
            f"Compared {self.compared:,} pairs of up to {self.largest:,} records. One record moved "
            f"the output by up to {self.farthest:.6g}; the bound is {self.bound:.6g}."
        )

    def _climb(self, examples: int) -> None:
        """Each episode draws pairs, and then changes the best of them step by step."""
        space, fresh = self.space, self.space.pairs(every_size=True)
        best: list[tuple[float, Pair]] = []
        for pair in [*space.extremes(space.least), *space.extremes(space.top)]:
            self._examine(pair)
            if _CLAIM in self.failures or self.unjudged:
                return
        for self.tried in range(examples):
            episode, step = divmod(self.tried, _EPISODE)
            if step == 0 and self.tried < examples - _EPISODE:
                best = []
            extreme = None
            if not best or step < max(0.4 * min(_EPISODE, examples), self.fewest):
                pair, self.drawn = next(fresh), self.drawn + 1
                extreme = space.near_overflow(pair) if self.tried % 10 == 9 else None
            else:
                pair = space.changed(best[int(len(best) * space.rng.random() ** 3)][1])
            height = self._examine(pair)
            if height is not None and extreme and _CLAIM not in self.failures:
                self._examine(extreme, near_overflow=True)
            if _CLAIM in self.failures or self.unjudged or (episode and not self.compared):
                return
            if height is not None:
                # Among equals the newest leads, so that the climb crosses plateaus.
                best = sorted([(height, pair), *best], key=lambda entry: -entry[0])[:5]

    def _examine(self, pair: Pair, near_overflow: bool = False) -> float | None:
        """Record what the pair shows, and return its height if the climb may use it.

        Near overflow nearly all float code gives NaN, so there only a finite excess counts.
        """
        try:
            move = self._move(pair)
        except Broke as error:
            if not near_overflow and RETURNS not in self.failures:
                self.broke(error, pair, self._move)
            return None
        self.compared, self.largest = self.compared + 1, max(self.largest, pair.shared + 1)
        self.finest = min(self.finest, move.tolerance) if move.distance else self.finest
        exceeds = move.distance > self.bound + move.tolerance
        if (exceeds or self.compared in (1, 10, 100)) and not self._repeats(pair, move):
            return None
        if exceeds and not self._is_stable(pair, move):
            reason = "a pair exceeds the bound by an amount that rounding decides"
            if not near_overflow:
                self.fail(
                    "holds_after_rounding", reason, pair, move.distance, self.bound, note=True
                )
            return None
        self.farthest = max(self.farthest, move.distance)
        if exceeds:
            self._fail(pair, move)
        return move.distance - move.tolerance

    def _move(self, pair: Pair) -> _Move:
        self.latest = pair
        batch, neighbour = pair.batches()
        return self._between(self._output(batch), self._output(neighbour), pair.shared + 1)

    def _output(self, batch: Batch) -> Output:
        (output,) = self.outputs([batch])
        if not len(output.values) and len(batch[0]):
            raise Broke("returned no numbers")
        if not np.isfinite(output.values).all():
            raise Broke(f"returned {'NaN' if np.isnan(output.values).any() else 'an infinity'}")
        return output

    def _between(self, first: Output, second: Output, records: int) -> _Move:
        if first.form != second.form:
            return _Move(math.inf, 0.0, (first, second))
        # An entry that did not move adds no rounding to the distance, however large it is.
        moved = first.values != second.values
        # Each record's term may be as long as the bound, though the terms cancel in the output.
        length = self._length(first.values[moved]) + self._length(second.values[moved])
        unit = max(self.units)  # of the coarsest dtype that went in or came out
        # Allow for the worst case of a float32 sum, or the usual error of one in half precision.
        roundings = max(_FLOAT32 * records, unit * math.sqrt(records) / 2)
        summing = roundings * (length + records * self.bound)
        rounding = unit * (2 * length + 4 * self.bound) + 256 * _FLOAT32 * self.bound
        distance = self._length(first.values - second.values)
        return _Move(distance, summing + rounding, (first, second))

    def _length(self, values: Array) -> float:
        peak = float(np.abs(values).max(initial=0))
        return peak * float(np.linalg.norm(values / peak, self.norm)) if 0 < peak < np.inf else peak

    def _repeats(self, pair: Pair, move: _Move) -> bool:
        for batch, output in zip(pair.batches(), move.outputs, strict=True):
            try:
                again = self._between(output, self._output(batch), pair.shared + 1)
            except Broke:
                again = _Move(math.inf, 0.0, move.outputs)
            if again.distance > again.tolerance:
                reason = "gave two outputs for one batch; fix its seed, or use find_violation"
                self.fail(_REPEATS, reason, pair, again.distance, 0.0, again.tolerance)
                self.unjudged = "the function is not deterministic"
                return False
        return True

    def _is_stable(self, pair: Pair, move: _Move) -> bool:
        """Whether the excess outlasts a change in the inputs' last digits.

        Where terms cancel, or a unit sits on its kink, rounding can move an output by any amount.
        """
        distances = [move.distance]
        for roundings in (-5, -11, -23, -47) if move.distance < math.inf else ():
            try:
                distances.append(self._move(self._nudged(pair, 1 + roundings * _FLOAT32)).distance)
            except Broke:
                continue
        spread = max(distances) - min(distances) if len(distances) > 1 else 0
        return min(distances) - 3 * spread > self.bound + move.tolerance

    def _nudged(self, pair: Pair, factor: float) -> Pair:
        """Ties, corners and round numbers stay, since a fault may need them."""
        for index, domain in enumerate(self.space.domains):
            values = pair.rows[index].astype(np.float64)
            stays = (np.frexp(values)[0] * 256 % 1 == 0) | ~np.isfinite(values)
            for end in domain.ordinary if domain.is_bounded else domain.limits:
                stays |= values == end
            nudged = np.where(stays, pair.rows[index], domain.nearest(values * factor, True))
            pair = pair.with_field(index, nudged) if domain.precision else pair
        return pair

    def _fail(self, pair: Pair, move: _Move) -> None:
        self.failing = pair, move
        first, second = move.outputs
        if first.form != second.form:
            reason = "one record changes the output's shape or structure"
            self.fail(_CLAIM, reason, pair, second.form, first.form)
        else:
            times = f"{move.distance / self.bound:.6g} times" if self.bound else "more than"
            reason = f"one record moves the output by {times} the bound"
            self.fail(_CLAIM, reason, pair, move.distance, self.bound, move.tolerance)

    def _sharpen(self, steps: int) -> None:
        """Drop records, climb at that size, and then make the values plain."""

        def reaches(pair: Pair, distance: float = 0) -> bool:
            try:
                move = self._move(pair)
            except Broke:
                return False
            enough = move.distance >= distance and move.distance > self.bound + move.tolerance
            if enough := enough and self._is_stable(pair, move):
                self.farthest = max(self.farthest, move.distance)
                self._fail(pair, move)
            return enough

        self.space.smaller(self.failing[0], reaches)
        plenty = 100 * self.bound  # a larger excess says no more
        for _ in range(steps):
            pair, move = self.failing
            if move.distance >= plenty:
                break
            if (changed := self.space.changed(pair)).shared <= pair.shared:
                reaches(changed, move.distance * (1 + 1e-6))
        kept = self.bound + 0.99 * (min(self.failing[1].distance, plenty) - self.bound)
        self.space.plainer(self.failing[0], lambda pair: reaches(pair, kept))
        self.space.smaller(self.failing[0], reaches)
