"""The last release of a classifier's fit. Clipping distorts the logits, and so the probabilities.

| classes | release          | a row adds                              | sensitivity | gives     |
|---------|------------------|-----------------------------------------|-------------|-----------|
| two     | classes by score | 1, for its class and its span of w v    | 1           | a w v + b |
| more    | overconfidence   | max softmax(f w v) − correct, at five f | √5          | f w v     |

The symbols and the sums are those of `private_descent.py`, and the weights w are public by now.
`correct` is 1 or 0, so each of the five entries is within ±1. One factor f cannot give a rare class
its odds, so two classes get Platt's scaling ("Probabilistic Outputs for Support Vector Machines",
1999), fitted to a noisy histogram in place of the rows. Both are fitted on the training rows.
"""

import math

import numpy as np

from refimpl.algorithms.rows import RowSums
from refimpl.dispatch import Array, to_host
from refimpl.mechanisms.releases import Accountant

# fmt: off
TEMPERATURE_SHARE = 0.005
LEAST_SPREAD      = 0.25   # of the logits, at the first temperature that is tried
TEMPERATURES      = 5      # each doubles the logits

PLATT_SHARES      = 0.01, 0.06
SPANS             = 13     # of the scores, which widen away from the middle
USUAL_SPREAD      = 1.3    # of calibrated logits: the middle of the prior on the slope
SLOPE_DOUBT       = 0.55   # the prior's standard deviation, in the slope's logarithm
SHIFT_DOUBT       = 0.1, 0.6  # that of the shift: at even odds, and for each unit of log odds
# fmt: on


def release_temperature(
    sums: RowSums, w: Array, accountant: Accountant, coef: Array, spread: float
) -> float:
    """The factor on the logits at which the mean confidence equals the accuracy."""
    logit_spread = spread * math.sqrt(np.mean((coef - np.mean(coef, axis=0)) ** 2))
    factors = LEAST_SPREAD * 2.0 ** np.arange(TEMPERATURES) / max(logit_spread, 1e-12)
    exact = sums.overconfidence(w, float(factors[0]) / spread, TEMPERATURES)
    gaps = accountant.release("overconfidence", exact, math.sqrt(TEMPERATURES), TEMPERATURE_SHARE)
    # The true gaps rise with the factor, so sorting only takes noise out.
    return float(np.exp(np.interp(0.0, np.sort(gaps), np.log(factors))))


def platt_share(mu: float, fewest: float) -> float:
    """The fewer people the smaller class has, the more it takes to see them."""
    return float(np.clip(8 / (mu * fewest), *PLATT_SHARES))


def release_platt(
    sums: RowSums, w: Array, accountant: Accountant, spread: float, middle: float, offset: float
) -> tuple[float, float]:
    """With two classes, the factor on the second's lead w v/`spread`, and what to add after it.

    `middle` is that lead at the rows' centre. The descent added `offset` to it. This release
    takes all the budget that is left.
    """
    weights = to_host(w).astype(np.float64)
    unit = max(math.sqrt(np.mean((weights[1, :-1] - weights[0, :-1]) ** 2)), 1e-12)
    # The middles and the edges of the spans, by turns. Rows that are alike in all directions
    # would have a lead with a standard deviation of about one unit.
    leads = middle + 1.2 * unit * np.sinh(np.arange(1 - SPANS, SPANS) / 4)
    exact, share = sums.classes_by_lead(w, leads[1::2] * spread), accountant.remaining
    counts = accountant.release("classes by score", exact, 1.0, share).reshape(SPANS, 2)
    # A span's people crowd towards its fuller neighbour. Its middle would make the slope too low.
    noise = accountant.scale(1.0, share)
    crowding = np.gradient(np.log(np.maximum(counts.sum(axis=1), 3 * noise + 1)))
    means = leads[::2] + np.gradient(leads[::2]) * np.tanh(crowding / 8) / 2
    slope, shift = fit_platt((means + offset) / unit, counts, noise)
    return slope / unit, shift + slope / unit * offset


def fit_platt(scores: Array, counts: Array, noise: float) -> tuple[float, float]:
    """a > 0 and b, for which sigmoid(a · score + b) is the second class's share of each span.

    It is Fisher scoring on each span's surplus of that class, which has mean 0 at the true share,
    however large the noise. Where the counts say little, a prior keeps the boundary at score 0.
    """
    (no, yes), totals = counts.T, np.maximum(counts.sum(axis=0), 0) + 4 * noise
    doubt = SHIFT_DOUBT[0] + SHIFT_DOUBT[1] * abs(math.log(totals[1] / totals[0]))
    a, b, design = USUAL_SPREAD, 0.0, np.stack([scores, np.ones_like(scores)])
    for _ in range(50):
        p = (1 + np.tanh(np.clip(a * scores + b, -30, 30) / 2)) / 2
        q = 1 - p
        # This estimate of a span's size shares no noise with its surplus.
        binomial = np.maximum(p * yes + q * no, 0) / (p * p + q * q) * p * q
        weighted = design * binomial / (binomial + noise**2 * (p * p + q * q))
        prior = np.array([a * SLOPE_DOUBT, doubt]) ** -2.0
        gradient = weighted @ (q * yes - p * no) - prior * [a * math.log(a / USUAL_SPREAD), b]
        step = np.linalg.solve(weighted * binomial @ design.T + np.diag(prior), gradient)
        # No step halves the slope, or moves the middle span's logit by more than 1.
        step *= 0.7 / max(1.0, 2 * abs(step[0]) / a, abs(step @ design[:, len(scores) // 2]))
        a, b = a + step[0], b + step[1]
    return float(a), float(b)
