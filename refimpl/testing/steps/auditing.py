"""An empirical lower bound on ε, from telling a mechanism's releases on two data sets apart.

(ε, δ)-privacy means that any event has P(event | A) ≤ e^ε P(event | B) + δ. A first part of the
runs learns a score, a second picks the event, and the rest bound its two chances exactly
(Clopper and Pearson). The event is fixed before those runs, so the bound holds for any mechanism.

A claim is judged by that bound and by a bet on the same runs, whose power `safe` rests on.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from tqdm import tqdm

from refimpl import checks
from refimpl.accounting import gaussian_epsilon
from refimpl.dispatch import Array
from refimpl.testing.report import Verdict
from refimpl.testing.steps.betting import (
    DEPENDENT_RUNS,
    FALSE_ALARM_RATE,
    HALF,
    Bet,
    Claim,
    Power,
    Tally,
    are_dependent,
    most_runs,
)
from refimpl.testing.steps.distinguisher import learn_scorer
from refimpl.testing.steps.outputs import (
    Broke,
    Runs,
    joined,
    paired,
    read_output,
    tabulate,
    tabulate_draws,
)

_LEARNING_SHARE, _MOST_LEARNING_RUNS = 0.15, 5000
_CHOOSING_SHARE = 0.2
_CHOOSING_RISK = 1e-4
"""Far below a usual risk, so that the choice does not chase a lucky tail."""


@dataclass(frozen=True)
class Audit:
    """The lower bounds that `audit` found. A low one does not prove any privacy.

    Attributes
    ----------
    epsilon
        A lower bound on ε at `delta`, for any mechanism.
    mu
        A lower bound on the μ of Gaussian differential privacy: the sharper test of Gaussian noise.
    delta, confidence, runs
        The arguments of `audit`. Each bound holds with probability `confidence`.
    verdict, reason
        Of the claimed ε: "unsafe", "safe" or "inconclusive"; and why, with the smallest fault that
        the runs would have found. With a claim, the audit is true only if it is `safe`.
    claim
        The `epsilon` that `audit` was given, if any.

    Examples
    --------
    >>> from refimpl.testing import Audit
    >>> round(Audit(2.0, mu=1.0, delta=1e-5, confidence=0.95, runs=1000).epsilon_if_gaussian, 1)
    4.4
    """

    epsilon: float
    mu: float
    delta: float
    confidence: float
    runs: int
    verdict: Verdict = "inconclusive"
    reason: str = "No claim was given; pass epsilon= for a verdict."
    claim: float | None = None

    @property
    def safe(self) -> bool:
        """The claim stands, and half the noise would have been convicted 19 times in 20."""
        return self.verdict == "safe"

    def __bool__(self) -> bool:
        return self.safe or self.claim is None

    def __repr__(self) -> str:
        bounds = f"ε ≥ {self.epsilon:.3g} at δ = {self.delta:g}, and μ ≥ {self.mu:.3g}"
        effort = f"{self.runs:,} runs on each data set, at a confidence of {self.confidence:g}"
        return f"{self.verdict}: {self.reason}\n{bounds} ({effort})"

    @property
    def epsilon_if_gaussian(self) -> float:
        """The ε of `mu`: a lower bound only for a mechanism with a Gaussian's privacy curve."""
        return gaussian_epsilon(self.mu, self.delta) if self.delta else math.inf if self.mu else 0.0


def audit(
    mechanism: Callable[..., Any],
    data: Any,
    neighbour: Any,
    *,
    runs: int,
    epsilon: float | None = None,
    delta: float = 1e-5,
    confidence: float = 0.95,
    score: Callable[[Any], float] | None = None,
    draws: Literal["one", "many"] = "one",
    progress: bool = False,
) -> Audit:
    """Run `mechanism` on each data set `runs` times, and return lower bounds on its ε.

    Parameters
    ----------
    mechanism
        From a data set to a release: numbers, arrays or text, or dicts, lists and tuples of them.
        Its runs must be independent, so it must not be seeded, or change the data.
    data, neighbour
        Passed on as they are. The more their releases differ, the higher the bound.
    runs
        At least 100. The bound cannot pass about ln(runs / 6).
    epsilon
        The claim, if you want a verdict. A private mechanism is called unsafe with a chance of at
        most 1 − `confidence`, plus one in a million.
    delta, confidence
        The δ at which ε is bounded, and the chance that the bound holds.
    score
        From a release to a number that tells the data sets apart. By default one is learnt.
    draws
        As in `find_violation`. With "many", `score` gets all of a call's draws at once.
    progress
        Show a progress bar.

    Examples
    --------
    >>> from refimpl.testing import audit
    >>> audit(sum, [0.0], [0.0, 1.0], runs=200).epsilon > 3  # a sum with no noise
    True
    """
    from scipy.special import ndtri

    runs = checks.integer("runs", runs, minimum=100)
    delta = delta if delta == 0 else checks.probability("delta", delta)
    risk = 1 - checks.probability("confidence", confidence)
    if not callable(mechanism):
        raise TypeError(f"mechanism must be a function of a data set, not {mechanism!r}")

    if draws not in ("one", "many"):
        raise ValueError(f"draws must be 'one' or 'many', not {draws!r}")
    claim = None if epsilon is None else checks.non_negative("epsilon", epsilon)
    bet = None if claim is None else Bet(Claim(claim, delta), FALSE_ALARM_RATE)
    scored, both = score or (lambda release: release), (data, neighbour)

    def sample(count: int) -> Runs:
        try:
            if draws == "many":
                return paired(
                    *(tabulate_draws(scored(mechanism(d, size=count)), count) for d in both)
                )
            outputs = [read_output(scored(mechanism(d)), set()) for _ in range(count) for d in both]
        except Broke as error:
            raise TypeError(f"the mechanism {error}, or pass score=") from None
        return paired(tabulate(outputs[::2]), tabulate(outputs[1::2]))

    done, width, is_blank = 0, 1, True

    def samples(total: int) -> Iterator[Runs]:
        """Short at first, so that a bet can follow its counts."""
        nonlocal done, width, is_blank
        while done < total:
            new = sample(min(total - done, max(done // 4, 8), most_runs(width), runs // 20))
            done, width = done + new.runs, new.values.shape[-1]
            is_blank = is_blank and bool(new.is_blank.all())
            if bet and not bet.is_won:
                bet.add(new)
            bar.update(new.runs)
            yield new

    with tqdm(None, "auditing", runs, leave=False, disable=not progress) as bar:
        learning = min(int(runs * _LEARNING_SHARE), _MOST_LEARNING_RUNS)
        scorer = learn_scorer(joined([*samples(learning)]))
        parts = [*map(scorer, samples(runs))]
    if is_blank:
        raise ValueError("every release was None or NaN, so there is nothing to audit")
    choosing, testing = np.split(np.concatenate(parts, axis=1), [int(runs * _CHOOSING_SHARE)], 1)
    tally = Tally(choosing, cuts=100)

    def lower(bound: Callable[[Array, Array], Array]) -> float:
        """`bound` takes an event's least chance on one data set, and its greatest on the other."""
        events = tally.best(lambda p, q: bound(*_chances(p, q, tally.runs, _CHOOSING_RISK)))
        side = int(events[1].merit > events[0].merit)
        likely, unlikely = events[side].hits(testing).sum(axis=1)[[side, 1 - side]]
        return max(0.0, float(bound(*_chances(likely, unlikely, testing.shape[1], risk))))

    least = lower(lambda p, q: np.log(np.maximum(p - delta, 1e-300) / q))
    found = least, lower(lambda p, q: ndtri(p) - ndtri(q)), float(delta), float(confidence), runs
    return Audit(*found, *_judged(bet, least), claim) if bet else Audit(*found)


def _judged(bet: Bet, least: float) -> tuple[Verdict, str]:
    if are_dependent(bet.held):
        return "inconclusive", f"The mechanism cannot be judged: {DEPENDENT_RUNS}."
    if bet.is_won or least > bet.claim.epsilon:
        return (
            "unsafe",
            f"An event is likelier on one data set than ε = {bet.claim.epsilon:g} allows.",
        )
    power = Power(bet)
    if bet.is_suspect:
        return "inconclusive", "The claim looks broken, but that is not yet proved; raise runs."
    if power.share < HALF:
        return "inconclusive", f"Ruling out half the noise takes runs={power.needed():_}. {power}"
    return "safe", str(power)


def _chances(likely: Array, unlikely: Array, runs: int, risk: float) -> tuple[Array, Array]:
    """The least chance that fits the first count, and the greatest that fits the second.

    Both hold but for a chance of `risk`, if the event was fixed first (Clopper and Pearson).
    """
    from scipy.special import betaincinv

    def least(hits: Array) -> Array:
        counts, places = np.unique(hits, return_inverse=True)
        found = betaincinv(np.maximum(counts, 1), runs - counts + 1, risk / 2)
        return np.where(counts > 0, found, 0)[places]

    return least(likely), 1 - least(runs - unlikely)
