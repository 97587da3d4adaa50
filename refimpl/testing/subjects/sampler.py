"""f(n, sampling_rate, steps): an iterable of `steps` batches of indices, by Poisson sampling.

Whether a row is in a batch must be an independent coin for every row, step and call. A batch is a
list, or an integer array of any library. Coins that are right but for a lower rate only depart
from the definition.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy
from array_api_compat import is_array_api_obj

from refimpl.dispatch import Array, to_host
from refimpl.testing.subjects.noise import FALSE_ALARM, require_uncorrelated
from refimpl.testing.trial import (
    Subject,
    Trial,
    Unreadable,
    Violation,
    require_at_least,
    require_at_most,
    table,
)

# No rate but 1 is a whole share of n, or one over a whole number, so that rounding shows.
_CASES = table(
    "n sampling_rate steps calls",
    (5, 1.0, 3, 2),
    (1, 0.4, 1, 300),
    (3, 0.3, 12, 150),
    (40, 0.03, 2500, 1),
    (17, 0.9, 40, 20),
    (1001, 0.0123, 600, 4),
    (70_001, 0.45, 32, 2),
    (300_007, 1e-4, 12, 1),
)
SAMPLER = Subject()


def _coins(trial: Trial, n: int, sampling_rate: float, steps: int, calls: int) -> Array:
    """Whether each row is in each batch of each call."""

    def run() -> list[Array]:
        batches = trial.implementation(n, sampling_rate, steps)
        return [_members(batch, n) for batch in itertools.islice(batches, steps + 1)]

    runs = [trial.call(run) for _ in range(calls)]
    fewest, most = min(map(len, runs)), max(map(len, runs))
    if most > steps:
        raise Violation("yielded more batches than steps", f"at least {most}", steps)
    if fewest < most:
        raise Violation("the number of batches depends on the draws", fewest, steps)
    if most < steps:
        trial.depart("yielded fewer batches than steps", most, steps)
    return np.array(runs, dtype=bool).reshape(calls, most, n)


def _members(batch: Any, n: int) -> Array:
    indices = np.asarray(to_host(batch) if is_array_api_obj(batch) else batch)
    are_indices = indices.dtype.kind in "iu" and np.all((indices >= 0) & (indices < n))
    if indices.ndim != 1 or (indices.size and not are_indices):
        raise Unreadable("a batch is no list of indices", indices.copy(), f"integers 0 to {n - 1}")
    members = np.zeros(n, dtype=bool)
    members[indices.astype(int)] = True
    if np.count_nonzero(members) < indices.size:
        raise Violation("a batch holds a row twice", indices.copy())
    return members


def _of_coins(test: Callable[[Trial, Array, float], None]) -> None:
    """Make it a property. What fails at the stated rate is harmless if it passes at a lower one."""

    @SAMPLER.holds(cases=_CASES, name=test.__name__)
    def run(trial: Trial, sampling_rate: float, **case: int) -> None:
        if (coins := _coins(trial, sampling_rate=sampling_rate, **case)).size:
            with trial.definition(lambda: test(trial, coins, min(coins.mean(), sampling_rate))):
                test(trial, coins, sampling_rate)


def _require_binomial(trial: Trial, what: str, counts: Array, trials: int, rate: float) -> None:
    """The counts are independent binomials, so the number of them past any value is binomial."""
    trial.false_alarm_rate += FALSE_ALARM
    ordered = np.sort(counts, axis=None)
    values = np.unique([ordered - 1, ordered])  # the sample's shares change only here
    shares = scipy.stats.binom.sf(values, trials, rate)
    found = ordered.size - ordered.searchsorted(values, side="right")
    law = scipy.stats.binom(ordered.size, shares)
    chances = np.minimum(law.cdf(found), law.sf(found - 1))
    if chances[i := chances.argmin()] < FALSE_ALARM / (2 * trials):
        reason = f"{what} is not binomial: the share above {values[i]} is wrong"
        raise Violation(reason, float(found[i] / ordered.size), float(shares[i]))


@SAMPLER.holds(cases=_CASES)
def takes_each_row_at_the_stated_rate(trial: Trial, **case: Any) -> None:
    coins, rate = _coins(trial, **case), case["sampling_rate"]
    places = {"": (0, 1, 2), " of a row": (0, 1), " of a step": (0, 2), " of a step's row": (0,)}
    for place, axes in places.items() if coins.size else ():
        trial.false_alarm_rate += FALSE_ALARM
        counts = coins.sum(axes, dtype=np.int32)
        trials, level = coins.size // counts.size, FALSE_ALARM / (2 * counts.size)
        fewest, most = (
            scipy.stats.binom.ppf(level, trials, rate),
            scipy.stats.binom.isf(level, trials, rate),
        )
        if not place and rate < 1:
            trial.resolves("the rate", most / trials / rate - 1)
        require_at_most(f"the rate{place}", counts.max() / trials, rate, most / trials - rate)
        with trial.definition():
            lowest = counts.min() / trials
            require_at_least(f"the rate{place}", lowest, rate, rate - fewest / trials)


@_of_coins
def sizes_and_turns_are_binomial(trial: Trial, coins: Array, rate: float) -> None:
    calls, steps, n = coins.shape
    _require_binomial(trial, "a batch's size", coins.sum(2), n, rate)
    _require_binomial(trial, "the size of all a call's batches", coins.sum((1, 2)), steps * n, rate)
    # A shuffle shows best in a span of one pass over the rows.
    for span in {steps, min(math.ceil(1 / rate), steps)} if rate else ():
        turns = coins[:, : steps - steps % span].reshape(calls, -1, span, n).sum(2)
        _require_binomial(trial, f"a row's number of turns in {span} steps", turns, span, rate)


@_of_coins
def is_independent_across_rows_steps_and_calls(trial: Trial, coins: Array, rate: float) -> None:
    def limit(t: float) -> float:
        # A coin is in two terms, so each sum splits into three of independent terms, and
        # Bernstein's inequality holds with three times the variance and the range.
        return rate * (1 - rate) * math.sqrt(6 * coins.size * t) + 2 * t

    sizes = dict(zip(("calls", "steps", "rows"), coins.shape, strict=True))
    require_uncorrelated(trial, coins - rate, sizes, limit)
