"""Testing one pair of batches against (ε, δ) by betting, and the power of that test.

**False alarms.** Let X and Y be independent runs on the two batches, A and B any events, a and b
stakes in [0, e^−ε), and 1A(X) be 1 if X is in A and else 0. Put

    F = (1 + a 1A(X)) (1 − b e^ε 1B(X)) ≤ 1 + a 1A(X) − b e^ε 1B(X),
    G = (1 + b 1B(Y)) (1 − a e^ε 1A(Y)) ≤ 1 + b 1B(Y) − a e^ε 1A(Y).

Privacy says P(X ∈ A) ≤ e^ε P(Y ∈ A) + δ, and the same for B with X and Y exchanged. So
E[F] + E[G] ≤ 2 + (a + b)δ. Both are positive, and a geometric mean is at most the arithmetic one,
so E[FG] = E[F] E[G] ≤ exp((a + b)δ). A wealth that each fresh pair of runs multiplies by
FG exp(−(a + b)δ) is therefore a positive supermartingale. It stays one if it is spread over many
choices of (A, a, B, b), and spread anew at any time, by any rule that reads earlier runs alone. By
Ville's inequality the chance that it *ever* grows 1/α-fold is at most α. That holds however the
pair was chosen, whenever the bet is paused, taken up again or dropped, and whenever it is read.

The proof and the power both need runs that are independent and alike. A mechanism that keeps state,
or shares noise among the draws of one call, breaks that, and `are_dependent` looks for it.

The factor is a term in (A, a) times a term in (B, b), and each depends on counts alone. So a `Bet`
spreads its wealth over every tail of every score and a range of stakes, in proportion to what each
would have won on runs that were set aside, and `Claim.winnings` gives the result at one go.

**Power.** That cannot be proved of every fault, since a fault may hide in an event too rare to
see. `Power` computes it for one class: the output is a function of the batch plus independent noise
on each entry, the pair moves that function by its whole sensitivity, and the noise is a share of
the least that the claim needs. The noise is Gaussian if δ > 0, and otherwise Laplace. The
calculation takes the log of the wealth to be normal, and allows for the runs that go into learning.
The tests hold it to planted faults.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from refimpl.accounting import calibrate_mu
from refimpl.dispatch import Array
from refimpl.testing.steps.distinguisher import Scorer, learn_scorer
from refimpl.testing.steps.outputs import Runs, joined, padded

FALSE_ALARM_RATE = 1e-6
HALF = 0.5
"""`safe` needs the power to convict this share of the noise, 19 times in 20."""
FEWEST_RUNS = 8
DEPENDENT_RUNS = (
    "its runs are not independent; start each from the same state, such as the same weights, "
    "and draw all of its noise anew"
)
_LARGEST_EPSILON = 300.0
"""No number of runs tells a larger one from it, and e^ε would overflow."""
_MOST_NUMBERS, _MOST_RUNS = 2**20, 30_000
"""That are held at once, for each batch."""
_SUSPECT = 3.0
"""A log of the wealth that a private pair reaches at most once in twenty bets."""
_DEPENDENT = 20.0
"""Independent runs look that dependent with a chance below 2e^−20 for each sample and batch."""
_TESTING_SHARE, _LEARNING_SHARE = 0.36, 0.2
"""Of a bet's runs, for its power: as if the first were all bet well, on a score from the second."""


def most_runs(width: int) -> int:
    """In one sample of outputs that wide."""
    return min(max(_MOST_NUMBERS // width, 2 * FEWEST_RUNS), _MOST_RUNS)


def are_dependent(samples: Sequence[Runs]) -> bool:
    """Whether some sample's outputs rank too high or too low among all those on the same batch.

    If not, its ranks are a draw without replacement, whose mean obeys Hoeffding's inequality.
    """
    whole, sizes = joined(samples), np.array([sample.runs for sample in samples])
    for totals in whole.values.sum(axis=-1) + whole.lengths:
        ordered = np.sort(totals)
        ranks = ordered.searchsorted(totals, "left") + ordered.searchsorted(totals, "right")
        means = np.add.reduceat(ranks / (2 * whole.runs), sizes.cumsum() - sizes) / sizes
        if (2 * sizes * (means - 0.5) ** 2).max() > _DEPENDENT:
            return True
    return False


class Event(NamedTuple):
    """A score is above a cut, or else is not."""

    merit: float
    score: int
    cut: float
    above: bool
    likely: int
    unlikely: int
    """How often it has happened on the batch on which it is likelier, and on the other."""

    def hits(self, scores: Array) -> Array:
        return (scores[..., self.score] > self.cut) == self.above


class Tally:
    """How often each score has fallen on each side of some cuts, which are finest in its tails."""

    def __init__(self, scores: Array, cuts: int = 20) -> None:
        ordered = np.sort(scores.reshape(-1, scores.shape[-1]).T, axis=-1)
        ranks = np.unique(scores.shape[1] ** np.linspace(0, 1, cuts) // 1).astype(int)
        ends = *scores.min(axis=1), *scores.max(axis=1)
        seen = np.column_stack([ordered[:, np.r_[ranks - 1, -ranks]], *ends])
        self.cuts = np.concatenate([seen, np.nextafter(seen, -np.inf)], axis=1)
        self.runs, self.below = 0, np.zeros((2, *self.cuts.shape), int)
        self.add(scores)

    def add(self, scores: Array) -> None:
        self.runs += scores.shape[1]
        for below, side in zip(self.below, np.sort(scores.swapaxes(1, 2), axis=-1), strict=True):
            below += [s.searchsorted(c, "right") for s, c in zip(side, self.cuts, strict=True)]

    @property
    def counts(self) -> Array:
        """With the axes (batch, above or not, score, cut)."""
        return np.stack([self.below, self.runs - self.below], axis=1)

    def best(self, merit: Callable[[Array, Array], Array]) -> list[Event]:
        """For each batch. `merit` takes events' counts on that batch and on the other."""
        counts, events = self.counts, []
        for merits, own, other in zip(
            merit(counts, counts[::-1]), counts, counts[::-1], strict=True
        ):
            at = above, score, cut = np.unravel_index(merits.argmax(), merits.shape)
            where = int(score), float(self.cuts[score, cut]), bool(above)
            events.append(Event(float(merits[at]), *where, int(own[at]), int(other[at])))
        return events


class Claim:
    def __init__(self, epsilon: float, delta: float) -> None:
        self.epsilon, self.delta = min(epsilon, _LARGEST_EPSILON), delta
        self.ratio = math.exp(self.epsilon)
        # At a small ε, a fault's excess is a small share of its event's chance.
        self.stakes = np.geomspace(0.02 * np.clip(epsilon, 0.05, 1), 0.95, 10) / self.ratio
        self.won, self.lost = np.log1p([self.stakes, -self.ratio * self.stakes])

    def events(self, tally: Tally, ratio: float | None = None) -> list[Event]:
        """Those that break the claim, or one with another e^ε, by the most standard errors."""
        ratio = ratio or self.ratio

        def excess(likely: Array, unlikely: Array) -> Array:
            gains = likely - ratio * unlikely - self.delta * tally.runs
            return gains / np.sqrt(ratio * (likely + unlikely + 1))

        return tally.best(excess)

    def closeness(self, tally: Tally) -> float:
        """The excess over a claim that is stricter by as much as these runs cannot resolve."""
        slack = 1 + math.sqrt(12 * self.ratio / tally.runs)
        return max(event.merit for event in self.events(tally, max(self.ratio / slack, 1)))

    def heights(self, tally: Tally) -> tuple[float, float, float]:
        """How bad a pair looks: on the whole, against the claim, and against half of its ε.

        Few runs show the last best, so it decides until the second stands out from chance.
        """
        near = self.closeness(tally)
        far = max(event.merit for event in self.events(tally, self.ratio**0.5))
        return (
            max(near, _SUSPECT) + 1e-3 * far / math.sqrt(tally.runs),
            near,
            far / math.sqrt(tally.runs),
        )

    def winnings(self, tally: Tally) -> float:
        """The log of what a unit on each event and stake would have come to.

        From one tally to a later one, it rises by the log of what the wealth is multiplied by.
        """
        counts = tally.counts.reshape(2, -1, 1)
        logs = counts * self.won + counts[::-1] * self.lost - tally.runs * self.delta * self.stakes
        peaks = logs.max(axis=(1, 2), keepdims=True)
        return float(peaks.sum() + np.log(np.exp(logs - peaks).sum((1, 2))).sum())


class Bet:
    """On one pair. It learns its scores anew whenever its runs have doubled."""

    def __init__(self, claim: Claim, risk: float, shifts: Sequence[Array] = ()) -> None:
        self.claim, self.goal, self.shifts = claim, -math.log(risk), shifts
        self.runs, self.wealth, self.is_won = 0, 0.0, False
        """On each batch; and the log of the wealth."""
        self.held: list[Runs] = []
        self.moved = np.zeros(1)
        """The sum of the differences between the batches, in the runs that are held no longer."""
        self.lesson = FEWEST_RUNS
        """The number of runs at which it next learns."""
        self.scorer: Scorer | None = None
        self.tally: Tally
        self.successor: tuple[Scorer, Tally] | None = None

    @property
    def step(self) -> int:
        """How many runs to add next. The wealth is looked at after each addition."""
        return min(max(self.runs // 4, FEWEST_RUNS), self.lesson - self.runs)

    @property
    def events(self) -> list[Event]:
        return self.claim.events(self.tally)

    @property
    def promise(self) -> float:
        return max(event.merit for event in self.events)

    @property
    def is_suspect(self) -> bool:
        return self.wealth > _SUSPECT or self.promise > _SUSPECT + 1

    @property
    def is_lopsided(self) -> bool:
        """Whether some event, however rare, has come far more often than the claim allows."""
        counts, claim = self.tally.counts, self.claim
        allowed = claim.ratio * (counts[::-1] + 1) + claim.delta * self.tally.runs
        return bool((counts > 4 * allowed).any())

    def add(self, sample: Runs) -> None:
        if self.scorer:
            self.tally.add(self.scorer(sample))
            self.wealth = self.base + self.claim.winnings(self.tally)
            self.is_won |= self.wealth >= self.goal
        if self.successor:
            self.successor[1].add(self.successor[0](sample))
        self.runs += sample.runs
        self.held.append(sample)
        while sum(each.runs for each in self.held[1:]) >= most_runs(sample.values.shape[-1]):
            moved = np.diff(self.held.pop(0).values.sum(axis=1), axis=0)[0]
            width = max(len(moved), len(self.moved))
            self.moved = padded(self.moved, width) + padded(moved, width)
        if self.runs >= self.lesson and not self.is_won:
            held, self.lesson = joined(self.held), 2 * self.runs
            first, second = (
                held.part(slice(held.runs // 2)),
                held.part(slice(held.runs // 2, None)),
            )
            moved = np.diff(first.values.sum(axis=1), axis=0)[0]
            scorer = learn_scorer(first, [moved + padded(self.moved, len(moved)), *self.shifts])
            self.successor = scorer, Tally(scorer(second))
        # Few wide outputs can be held, so new scores may have to wait for counts to spread it by.
        if self.successor and not self.is_won:
            if self.scorer and self.successor[1].runs < self.runs / 3:
                return
            (self.scorer, self.tally), self.successor = self.successor, None
            self.base: float = self.wealth - self.claim.winnings(self.tally)


class Power:
    """What a bet would have convicted 19 times in 20, in outputs like those that it saw."""

    def __init__(self, bet: Bet) -> None:
        self.claim, self.goal, self.runs = bet.claim, bet.goal, bet.runs
        values = joined(bet.held).values
        variances = values.var(axis=1).mean(axis=0)
        squares = np.diff(values.mean(axis=1), axis=0)[0][variances > 0] ** 2
        self.width = max(len(squares), 1)
        self.entries = self._entries(squares / variances[variances > 0], 2 / values.shape[1])
        self.share = max((s for s in np.arange(1, 96) / 100 if self.finds(s, self.runs)), default=0)
        """The largest share of the noise that it would have convicted."""

    def _entries(self, squares: Array, error: float) -> int:
        """Over how many entries the record's move may be spread, which makes Laplace noise hide it.

        `squares` are the entries' squared moves in standard deviations, with a variance of `error`.
        """
        total = max(squares.sum() - error * self.width, 0)
        most = total + 2 * math.sqrt(2 * self.width * error**2 + 4 * error * total)
        if self.width == 1 or most < self.claim.epsilon**2 / (4 * self.width):
            return 1  # half the noise would move it far more, however the move were spread
        largest = max(math.sqrt(squares.max()) - 2 * math.sqrt(error), 1e-9)
        return min(round(most / largest**2), self.width) or 1

    def finds(self, share: float, runs: float) -> bool:
        from scipy.special import ndtr

        epsilon, delta = self.claim.epsilon, self.claim.delta
        if delta:
            mu = calibrate_mu(max(epsilon, 1e-9), delta) / share
        else:  # the Gaussian with the same Kullback-Leibler divergence
            each = epsilon / share / self.entries
            mu = math.sqrt(2 * self.entries * max(each + math.expm1(-each), 0))
        # The score's direction is learnt with an error in every entry.
        mu *= mu / math.sqrt(mu**2 + 2 * (self.width - 1) / (_LEARNING_SHARE * runs) + 1e-300)
        cuts = np.linspace(0, 8, 81)[:, None]
        p, q = ndtr(mu - cuts), ndtr(-cuts)
        # An event must be seen before it is bet on, and Laplace noise's loss has no long tail.
        fits = (p * runs > 50) & (bool(delta) | (cuts * mu - mu**2 / 2 < epsilon / share))
        bets = 2 * _TESTING_SHARE * runs  # one for each batch
        won, lost = self.claim.won, self.claim.lost
        mean = bets * (p * won + q * lost - delta * self.claim.stakes)
        square = bets * (p * (1 - p) * won**2 + q * (1 - q) * lost**2)
        return bool(np.any(fits & (mean - 1.645 * np.sqrt(square) >= self.goal)))

    def needed(self) -> float:
        """The runs on each batch that `safe` takes, or infinity if 10¹² would not do."""
        tries = (math.ceil(1.1**k) for k in range(30, 290))
        return next((runs for runs in tries if self.finds(HALF, runs)), math.inf)

    def __str__(self) -> str:
        if not self.share:
            return "So few runs could not be counted on to convict any mechanism at this ε."
        spread = "" if self.claim.delta else f", in at most {self.entries} of its entries"
        law = "Gaussian" if self.claim.delta else "Laplace"
        return (
            f"It would have convicted, 19 times in 20, a mechanism that adds {self.share:.0%} or "
            f"less of the {law} noise that the claim needs, if the one pair that it tested in full "
            f"({2 * self.runs:,} runs) moves the output by its whole sensitivity{spread}."
        )
