"""The search for neighbouring batches on which a random mechanism breaks (ε, δ).

It tries extreme batches, and then works in rounds of growing size, so that a gross fault is found
at once. A round screens many pairs, gives more runs to fewer of them, and bets on the last few.
A plain pair then gets a tenth of all the runs, and the pair that looks worst gets four tenths.

Screening decides only where to bet. The k-th bet is opened, before any of its runs, with the risk
1e-6 · 10 / ((k + 9)(k + 10)). These add up to less than 1e-6, and `betting` proves that each bet
keeps to its own, so that is the chance of a false alarm, however the runs are spent.

The outputs and the seed decide every step. The clock only ends the search or passes over a pair,
and either makes it inconclusive.
"""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Literal, TypeAlias

import numpy as np

from refimpl import checks
from refimpl.testing.report import Report
from refimpl.testing.steps.betting import (
    DEPENDENT_RUNS,
    FALSE_ALARM_RATE,
    FEWEST_RUNS,
    HALF,
    Bet,
    Claim,
    Power,
    Tally,
    are_dependent,
    most_runs,
)
from refimpl.testing.steps.distinguisher import jumps, separations, squared_distance
from refimpl.testing.steps.draws import DRAWS, Drawer, implied_draws
from refimpl.testing.steps.neighbours import Neighbours
from refimpl.testing.steps.outputs import Broke, Runs, joined
from refimpl.testing.steps.records import Field, Pair, join, take
from refimpl.testing.steps.search import RETURNS, OutOfTime, Search
from refimpl.testing.target import CannotRun
from refimpl.testing.time_limit import DEFAULT_SECONDS, TimedOut

_CLAIM = "keeps_epsilon_and_delta"
_FIRST_ROUND = 1500
_LEAST_SEARCH = 20_000
"""Fewer runs screen too few pairs to call anything safe."""
_USUAL_SEARCH, _USUAL_TEST, _MOST_RUNS = 300_000, 100_000, 20_000_000
"""Where the caller names no runs: the least for a search and for a given pair, and the most."""
_GLARING, _QUICK_BET = 4, 64
"""A pair whose squared separation is above the first gets a bet of that many runs at once."""
_DEAR = 5000
"""A conviction that took more runs is not repeated just to have rounder numbers."""
_PROMISING = 2.5
"""A pair whose best event is that many standard errors past the claim is worth more runs."""

Heights: TypeAlias = tuple[float, ...]
"""How bad a pair looks, by one measure or several."""


def find_violation(
    mechanism: Callable[..., Any],
    record: Sequence[Field],
    epsilon: float,
    delta: float,
    *,
    neighbours: str = "add_remove",
    seconds: float = 60,
    backend: str = "numpy",
    device: str = "cpu",
    min_records: int = 1,
    max_records: int | None = None,
    seed: int = 0,
    runs: int | None = None,
    draws: Literal["one", "many", "mapped"] | None = None,
    timeout: float = DEFAULT_SECONDS,
    pair: Any = None,
) -> Report:
    """Look for neighbouring batches on which `mechanism` is not (ε, δ)-differentially private.

    It convicts a private mechanism at most once in a million searches. An exception is a failure
    too, so a mechanism that may decline should return `None`. The report is `safe` only if the
    runs would have convicted half the noise on the pair that looked worst, 19 times in 20.

    Parameters
    ----------
    mechanism
        A random function with one argument for each field, which holds the records along its
        first axis. It returns numbers, arrays or text, or dicts, lists and tuples of them. Its
        runs must be independent, so it must not reset a seed.
    epsilon, delta
        The claim. The runs that a verdict takes grow as e^ε, so test at an ε of about 1.
    runs
        How many to make, unless a violation is found first. By default there are 300,000, or
        100,000 on a given pair, and more while `safe` needs them or a pair looks suspect. A search
        makes three times as many if the output takes more than two forms, such as lengths.
    seconds
        If they pass first, the report is inconclusive.
    draws
        With "many", the mechanism also takes `size=`, and returns that many independent outputs:
        as a list, or along the first axis of an array, or of each in a tuple or a dict. With
        "mapped", a torch mechanism runs under `torch.vmap`, and a JAX one, which also takes `key=`
        and draws from that alone, under `jax.jit` and `jax.vmap`. The key may also come first. By
        default it is "many" if the mechanism needs a `size`, "mapped" if it needs a `key`, and
        otherwise "one".
    record, neighbours, backend, device, min_records, max_records, seed, timeout, pair
        As in `check_sensitivity`.

    Examples
    --------
    >>> import numpy as np
    >>> from refimpl.testing import Field, find_violation
    >>> rng = np.random.default_rng(0)
    >>> def noisy_mean(x):  # the number of records sets the scale of its noise
    ...     return (x.sum(axis=0) + rng.laplace(scale=5, size=5)) / len(x)
    >>> find_violation(noisy_mean, (Field((5,), 0, 1),), epsilon=1, delta=0).verdict
    'unsafe'
    """
    epsilon = checks.non_negative("epsilon", epsilon)
    delta = 0.0 if delta == 0 else checks.probability("delta", delta)
    seconds = checks.positive("seconds", seconds)
    runs = None if runs is None else checks.integer("runs", runs, minimum=200)
    if draws is None:
        draws = implied_draws(mechanism, len(record) if isinstance(record, Sequence) else 1)
    if not isinstance(draws, str) or draws not in DRAWS:
        raise ValueError(f"draws must be 'one', 'many' or 'mapped', not {draws!r}")
    if draws == "mapped" and backend not in ("torch", "jax"):
        raise ValueError(f"a mapped mechanism needs backend='torch' or 'jax', not {backend!r}")
    few = (1 if draws == "mapped" else 2) if backend == "jax" else None
    space = Neighbours(record, neighbours, min_records, max_records, seed, few)
    claim = {"epsilon": epsilon, "delta": delta, "neighbours": neighbours, "seconds": seconds}
    settings = {"backend": backend, "device": device, "draws": draws, "timeout": timeout}
    return _Privacy(mechanism, space, runs, **claim, **settings).report(pair)


class _Spent(Exception):
    """The runs are used up."""


class _Won(Exception):
    """Holds the pair whose bet was won."""


class _Privacy(Search):
    name, subject, claim = "find_violation", "privacy", _CLAIM
    false_alarm_rate = FALSE_ALARM_RATE

    def __init__(self, f: Any, space: Neighbours, runs: int | None, **given: Any) -> None:
        super().__init__(f, space, **given)
        self.claimed, self.runs = Claim(given["epsilon"], given["delta"]), runs
        self.drawer, self.is_mapped = Drawer(self, given["draws"]), given["draws"] == "mapped"
        self.fresh = itertools.chain(space.extremes(space.least), space.pairs(every_size=False))
        self.plain = space.among(*space.corners[::-1], space.least)
        """The smallest pair whose records lie at opposite corners. It is never dropped."""
        self.leaders: list[Pair] = []
        self.climbers: list[Pair] = []
        self.bets: dict[int, tuple[Pair, Bet]] = {}
        """By the identity of their pair. Those that lose a round are dropped, with their runs."""
        self.screened = self.opened = 0
        self.slow_sizes: set[int] = set()
        self.width, self.is_blank, self.forms = 1, True, set[int]()

    def effort(self) -> str:
        return f"Made {self.calls:,} runs on {self.screened or 1:,} pairs."

    def look(self, given: Pair | None) -> None:
        self.start = time.monotonic()
        self.end, late = self.start + self.arguments["seconds"], False
        try:
            self._spend(given)
        except _Won as won:
            self._require_independence(won.args[0])
            self._convict(won.args[0], shrink=given is None)
        except Broke as error:
            self._broke(error)
        except (_Spent, OutOfTime) as error:
            late = isinstance(error, OutOfTime)
        if not self.failures and self._says_nothing:
            self.fail(RETURNS, "returned no finite number in any run", self.latest)
        if self.failures:
            self.unjudged = "the search ended at a call that gave no output"
        else:
            self.unjudged = self._doubt(given is None, late)

    def _doubt(self, searched: bool, late: bool) -> str:
        """Why the mechanism cannot be called safe, and what it would take. Empty if it can."""
        bets = [bet for _, bet in self.bets.values() if bet.scorer]
        advice = "raise seconds, or make runs faster with draws="
        if self.arguments["backend"] == "jax" and not self.is_mapped:
            advice = "raise seconds, or give the mechanism a `key` argument, so that it is mapped"
        if not bets:
            return f"time ran out before any pair's test; {advice}" if late else "raise runs"
        bet = max(bets, key=lambda bet: bet.runs)
        if are_dependent(bet.held):
            return DEPENDENT_RUNS
        power, least = Power(bet), _LEAST_SEARCH * searched
        self.power = str(power)
        enough = max((4.8 if searched else 2.1) * power.needed(), least)
        if enough > _MOST_RUNS:
            takes = f"about {enough:.0e} runs" if enough < math.inf else "too many runs"
            plan = f"ruling out half the noise takes {takes}; test fewer outputs, at an ε near 1"
        else:
            enough = round(enough * 1.05, 1 - int(math.log10(enough)))
            pace = (time.monotonic() - self.start) / self.calls
            plan = f"ruling out half the noise takes about runs={enough:_.0f}"
            plan += f", or {enough * pace:.2g} s at this pace" if late else ""
        if late:
            return f"time ran out after {self.calls:,} runs; {advice}, or name fewer runs: {plan}"
        if self.slow_sizes:
            sizes = ", ".join(str(size + 1) for size in sorted(self.slow_sizes))
            return f"batches of {sizes} records were too slow to test; leave them out, or {advice}"
        if any(each.is_suspect for each in bets):
            return "a pair looks as if it breaks the claim, but that is not yet proved; raise runs"
        return plan if power.share < HALF or (self.runs or least) < least else ""

    @property
    def _says_nothing(self) -> bool:
        """Whether each run gave the same `None` or NaN, as a missing `return` would."""
        return self.is_blank and len(self.forms) == 1

    def _spend(self, given: Pair | None) -> None:
        space, total = self.space, self.runs or (_USUAL_TEST if given else _USUAL_SEARCH)
        for pair in [given] if given else space.extremes(space.top):
            self._sample(pair, 1)
        budget = float(_FIRST_ROUND)
        self.leaders = [given] if given else []
        while True:
            while not given and (left := total / 2 - self.calls) > 0.02 * total:
                self._round(left if left < 2 * budget else budget)
                budget *= 3
            if not given:
                # No screening sees a rare event, but one that gives a record away shows here.
                self._advance(self.plain, total / 20)
                self._follow_suspects()
            leader = self.leaders[0] if self.leaders else next(self.fresh)
            bet = self._advance(leader, (total - self.calls) // 2)
            if self.runs or self._says_nothing:
                return
            while (power := Power(bet)).share < HALF and self.calls < _MOST_RUNS:
                self._advance(leader, max(min(power.needed() - bet.runs, bet.runs), bet.runs // 20))
            if self.claimed.delta and not given:  # a wrong δ shows in rare events alone
                self._advance(self.plain, self.calls / 20)
            self._follow_suspects()
            # Outputs of many forms split the runs among them, so each event is rarer.
            has_forms = not given and len(np.unique(bet.held[-1].forms)) > 2
            is_open = bet.promise > _PROMISING or (has_forms and total == _USUAL_SEARCH)
            if self.calls >= _MOST_RUNS or not is_open:
                return
            total = 3 * self.calls

    def _follow_suspects(self) -> None:
        """Until each bet is won, or shows nothing any more."""
        for pair, bet in self.bets.values():
            while (bet.is_suspect or bet.is_lopsided) and self.calls < _MOST_RUNS:
                self._advance(pair, bet.runs / 4)

    def _sample(self, pair: Pair, runs: float, magnified: bool = False) -> Runs:
        """A mapped mechanism is not magnified, but gets one key for both batches."""
        self.latest = pair
        runs = min(max(int(runs), 1), most_runs(self.width))
        if self.calls + 2 * runs > (self.runs or math.inf):
            raise _Spent
        grown = self.space.magnified(pair) if magnified and not self.is_mapped else None
        try:
            sample = self.drawer.sample(grown or pair.batches(), runs, coupled=magnified)
        except (Broke, TimedOut):
            if grown and len(self.latest_batch[0]) > self.space.grown:  # name a pair that holds it
                rows = join(take(self.latest_batch, range(pair.differing - 1)), self.latest_batch)
                self.latest = Pair(rows, pair.differing, 0)
            raise
        self.width = max(self.width, sample.values.shape[-1])
        if self.is_blank:
            self.is_blank = bool(sample.is_blank.all())
            self.forms.update(sample.forms.ravel().tolist())
        return sample

    def _is_too_slow(self, pair: Pair) -> bool:
        """Whether a bet could not end in time, as when a solver diverges on these batches."""
        if self.drawer.draws != "one":
            return False
        if pair.shared not in self.slow_sizes:
            # The first may compile. Both are always made, lest the clock move a seeded generator.
            self._sample(pair, 1)
            start = time.monotonic()
            self._sample(pair, 1)
            if (time.monotonic() - start) * _QUICK_BET > self.arguments["seconds"]:
                self.slow_sizes.add(pair.shared)
        return pair.shared in self.slow_sizes

    def _round(self, budget: float) -> None:
        """Leaves the pairs that look worst in `leaders`."""
        stop, last_quick_bet = self.calls + budget, self.opened + 3

        def direct(pair: Pair, runs: float) -> Heights:
            position, scale, scores = separations(self._sample(pair, runs))
            # A slow mechanism may have no runs to spare for the rest of the screening.
            if max(position, scale) > _GLARING and self.opened < last_quick_bet:
                self._advance(pair, _QUICK_BET)
            return *self.claimed.heights(Tally(scores, cuts=8))[1:], position, scale

        def by_bet(pair: Pair, runs: float) -> Heights:
            return self.claimed.heights(self._advance(pair, runs).tally)

        count = max(int(min(0.7 * budget**0.5, budget / 70)), 3)
        changes = range(count // 2 if self.leaders else 0)
        pairs = [self.space.changed(self.leaders[i % len(self.leaders)]) for i in changes]
        pairs += itertools.islice(self.fresh, count - len(pairs))
        pairs += self._tipping_points(int(0.05 * budget))
        self.screened += len(pairs)
        pairs = [pair for pair in pairs if not self._is_too_slow(pair)]
        finalists = self._halve(pairs, direct, 0.4 * budget, keep=4)
        finalists += self._climb(pairs, 0.12 * budget) + self.leaders[:1]
        finalists += [] if self._is_too_slow(self.plain) else [self.plain]
        finalists = list({id(pair): pair for pair in finalists}.values())
        self.leaders = self._halve(finalists, by_bet, 0.6 * (stop - self.calls), 2)
        kept = {id(pair) for pair in (*self.leaders, self.plain)}
        self.bets = {key: entry for key, entry in self.bets.items() if key in kept}
        if self.leaders:
            self.leaders = self._halve(self.leaders, by_bet, stop - self.calls, 2)

    def _tipping_points(self, length: int) -> list[Pair]:
        """Where the output jumps as a batch fills with one record: a threshold, or an overflow."""
        space, found = self.space, []
        if self.arguments["backend"] == "jax" and space.differing == 1:
            return []  # each size would be compiled
        for start, end in (space.corners, space.corners[::-1]):
            pairs = space.walk(start, end, length)
            sizes = jumps(joined([self._sample(pair, 1) for pair in pairs[::2]]))
            found += [pairs[i] for i in np.argsort(-sizes, kind="stable")[:2]]
        return found

    def _halve(
        self, pairs: list[Pair], measure: Callable[[Pair, float], Heights], budget: float, keep: int
    ) -> list[Pair]:
        """Measure all pairs, then the best third on more runs, and so on. The best comes first."""
        stages = max(math.ceil(math.log(len(pairs) / keep, 3) - 1e-9), 1) if pairs else 0
        for _ in range(stages):
            runs = max(budget / stages / len(pairs) / 2, FEWEST_RUNS)
            # Each measure's best goes on, since a pair that only just keeps the claim can top one.
            ranks = np.argsort(-np.array([measure(pair, runs) for pair in pairs]), 0, kind="stable")
            order = list(dict.fromkeys(ranks.flat))[: max(math.ceil(len(pairs) / 3), keep)]
            pairs = [pairs[i] for i in order]
        return pairs

    def _climb(self, pairs: list[Pair], budget: float) -> list[Pair]:
        """Towards the record that moves the output most, which magnified runs show clearly."""

        def height(pair: Pair, runs: float) -> Heights:
            copies = 1 if self.is_mapped else self.space.copies(pair)
            return (squared_distance(self._sample(pair, runs, magnified=True).values) / copies**2,)

        def fits(pair: Pair) -> bool:
            return self.is_mapped or (
                pair.shared in self.space.small and self.space.copies(pair) > 1
            )

        steps = min(int(budget / 3 / FEWEST_RUNS), 400 if self.is_mapped else 100)
        runs = max(min(budget / 3 / max(steps, 1), 32), FEWEST_RUNS)
        starts = [*self.climbers, *filter(fits, pairs)][: steps // 2]
        best = [(height(pair, runs), pair) for pair in starts]
        for _ in range(steps - len(starts) if starts else 0):
            best = sorted(best, key=lambda entry: entry[0], reverse=True)[:6]
            pair = self.space.changed(best[int(len(best) * self.space.rng.random() ** 2)][1])
            best += [(height(pair, runs), pair)] if fits(pair) else []
        self.climbers = self._halve([pair for _, pair in best], height, min(budget / 3, 4000), 3)
        return self.climbers[:1]

    def _open(self, pair: Pair, runs: float) -> Bet:
        self.opened += 1
        risk = self.false_alarm_rate * 10 / ((self.opened + 9) * (self.opened + 10))
        shifts = []
        if self.width > 1 and (self.is_mapped or self.space.copies(pair) > 1):
            # They show the direction in which a wide output moves long before its own runs do.
            values = self._sample(pair, min(runs / 8, 64) + 2, magnified=True).values
            shifts = [*np.diff(values.mean(axis=1), axis=0)]
        return Bet(self.claimed, risk, shifts)

    def _advance(self, pair: Pair, runs: float) -> Bet:
        """Bet on so many more runs on each batch."""
        if id(pair) not in self.bets:
            self.bets[id(pair)] = pair, self._open(pair, runs)
        bet = self.bets[id(pair)][1]
        until = bet.runs + max(int(runs), FEWEST_RUNS)
        # A bet that is winning goes on past its share.
        while bet.runs < until or (bet.runs < 2 * until and bet.is_suspect):
            step = min(bet.step, until - bet.runs) if bet.runs < until else bet.step
            bet.add(self._sample(pair, step))
            if bet.is_won:
                raise _Won(pair)
        return bet

    def _broke(self, error: Broke) -> None:
        with suppress(_Spent, OutOfTime):
            self.broke(error, self.latest, lambda pair: self._sample(pair, 2))

    def _require_independence(self, pair: Pair) -> None:
        """Noise that a call shares among its draws can win a bet in a few small samples."""
        samples = [*self.bets[id(pair)][1].held]
        with suppress(_Spent, OutOfTime, Broke):
            for _ in range(0 if self.drawer.draws == "one" else 8):
                samples.append(self._sample(pair, 256))
        if are_dependent(samples):
            raise CannotRun(DEPENDENT_RUNS)

    def _convict(self, pair: Pair, shrink: bool) -> None:
        bet = self.bets[id(pair)][1]
        events, runs = bet.events, bet.tally.runs
        event = max(events)
        names = ("the batch", "its neighbour")[:: 1 if event is events[0] else -1]
        reason = (
            f"an event happened in {event.likely:,} of {runs:,} runs on {names[0]}, and in "
            f"{event.unlikely:,} on {names[1]}, which (ε, δ) does not allow"
        )
        allowed = self.claimed.ratio * event.unlikely / runs + self.claimed.delta
        self.fail(_CLAIM, reason, pair, event.likely / runs, allowed)
        if shrink:
            with suppress(_Spent, OutOfTime, Broke):
                self._shrink(pair, bet.runs)

    def _shrink(self, pair: Pair, cost: int) -> None:
        """A smaller pair must look nearly as bad, and is reported only if it too is convicted."""
        last, runs = self.calls + max(4 * cost, 10_000), max(cost // 4, 2 * FEWEST_RUNS)

        def height(pair: Pair) -> float:
            bet = Bet(self.claimed, 1)
            bet.add(self._sample(pair, runs))
            return self.claimed.closeness(bet.tally)

        level = 0.7 * height(pair)
        for simplify in (self.space.smaller, self.space.plainer)[: 1 + (cost < _DEAR)]:
            simpler = simplify(pair, lambda each: self.calls < last and height(each) >= level)
            try:
                if simpler is not pair:
                    self._advance(simpler, 2 * cost)
            except _Won:
                self._convict(pair := simpler, shrink=False)
