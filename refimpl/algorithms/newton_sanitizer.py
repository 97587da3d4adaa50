"""`method="newton"`: one-vs-rest logistic regression by noisy Newton steps.

This is DP-Newton of Mehta, Krichene, Thakurta, Kurakin and Cutkosky, "Differentially Private Image
Classification from Features" (arXiv 2211.13403). Their code is `train_newton.py` in
google-research's `dp_transfer`. Rows have norm at most C. For T steps and each of K classes:

    g = Σ a (p − y) x          + noise of scale σ₂ s C
    H = Σ a p (1 − p) x xᵀ     + noise of scale σ₁ s C²/4
    w ← w − η (H + λI)⁻¹ g

Here p = sigmoid(w·x). In the row's own class y = a = 1, and in the others y = 0 and a = α.
A person adds the mean of their rows' terms. H's noise is symmetric. A statistic that gets a share
of the fit's μ² over all its steps has σ = √(T/share)/μ. All classes' H together have the
sensitivity s/4, and all their g the sensitivity s.

| symbol | in their code | here                    |
|--------|---------------|-------------------------|
| w      | `wopt`        | a row of `w`            |
| g, H   | `grad_hess`   | `gradients`, `hessians` |
| T      | `num_epochs`  | `steps`                 |
| η, λ   | `lr`, `reg`   | `rate`, `ridge`         |
| α      | `alpha`       | `alpha`                 |
| C      | `max_norm`    | 1                       |
| s      |               | `spread`                |

Departures, each with its reason:

- Rows are centred privately, given a constant feature for the intercept, and scaled to unit norm
  instead of clipped, so there is no C to tune. A private temperature then scales the result, so
  that its probabilities mean something. `private_descent.py` does both for every method.
- g and H are exact integers. Their sums of floats can move by more than the sensitivity, since one
  row changes how the others are rounded.
- s is √(1 + α²(K − 1)), not √K. One row counts in full in one class only, so this is its true
  sensitivity, and a small α then saves noise.
- H is not projected onto the positive semidefinite matrices. λ outweighs the noise instead, which
  saves an eigendecomposition a class, and the solve is direct rather than by conjugate gradients.
- α follows from K, and λ and η from the noise and a noisy count, since tuning would cost privacy.
- Hessians get a tenth of the budget, not half: λ damps their noise, but not the gradients'.
- Every logit is offset by `LOGIT_OFFSET`, for the reason given there.
- ε comes from the exact Gaussian curve, which is never looser than their Rényi bound.
"""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from array_api_compat import array_namespace

from refimpl.algorithms import private_descent
from refimpl.algorithms.private_descent import Descent, Head, Options, Plan, zero_weights
from refimpl.algorithms.rounding import (
    GOLDEN,
    PHASES,
    as_bytes,
    dithered,
    logits,
    longest_entries,
    round_weights,
    weighted_rows,
)
from refimpl.algorithms.rows import Rows, Total, weight
from refimpl.dispatch import Array, compiled
from refimpl.linear.algebra import solve_ridge
from refimpl.linear.softmax import one_hot, sigmoid
from refimpl.mechanisms.exact_sum import Rounded, integer_product, one_vs_rest
from refimpl.mechanisms.releases import Accountant
from refimpl.mechanisms.sanitizer import class_spread

STEPS = 3
HESSIAN_SHARE = 0.1
# Added to every logit, so it changes no ranking. Rows start out rejected by every class, and a
# row's residual in its own class is then near the 1 that the sensitivity pays for, not 1/2.
LOGIT_OFFSET = -2.0
MAX_RATE = 6.0
PART_ENTRIES = 2**22
"""A stack of matrices is released in parts of this size, each of which a checkpoint records."""


def fit(rows: Rows, accountant: Accountant, options: Options) -> Head:
    # These sums have the largest bound, so this refuses too much noise before any is made.
    alpha = negative_weight(rows.classes)
    gradients = one_vs_rest(errors, (rows.width,), range(rows.classes), rows.classes, alpha)
    accountant.integer_scale(
        gradients.bound * weight(rows), HESSIAN_SHARE / (options.steps or STEPS)
    )
    return private_descent.fit(rows, accountant, options, descend)


def descend(rows: Rows, accountant: Accountant, plan: Plan) -> Descent:
    steps, spread = plan.options.steps or STEPS, spread_of(rows.classes)
    shares = HESSIAN_SHARE / steps, (plan.share - HESSIAN_SHARE) / steps
    ridge = safe_ridge(accountant.scale(spread / 4, shares[0]), rows.width, plan.people)
    # Make up for the part of λ that dwarfs a class's own curvature.
    rate = min(1 + ridge / (plan.people / rows.classes / 4), MAX_RATE)
    paid = [
        (
            accountant.pay("class Hessians", spread / 4, shares[0]),
            accountant.pay("class gradients", spread, shares[1]),
        )
        for _ in range(steps)
    ]

    w, total = zero_weights(rows), rows.rounded(plan.frame)
    for orders in plan.options.track(paid):
        w = _stepped(w, direction(rows, total, accountant, w, orders, ridge), rate)
    return Descent(w, total)


def direction(
    rows: Rows, total: Total, accountant: Accountant, w: Array, orders: Any, ridge: float
) -> Array:
    """(H + λI)⁻¹g for every class. `orders` are the payments for this step's H and g."""
    alpha, parts = negative_weight(rows.classes), []
    bytes_, scale = round_weights(w, 1.0)
    for some in class_ranges(rows):
        model = bytes_[some.start : some.stop, :], scale
        hessians = one_vs_rest(curved_rows, (rows.width,) * 2, some, rows.classes, alpha)
        gradients = one_vs_rest(errors, (rows.width,), some, rows.classes, alpha)
        sums = total(hessians, *model), total(gradients, *model, some.start)
        parts.append([order(exact) for order, exact in zip(orders, sums, strict=True)])
    accountant.expect(order.draw for part in parts for order in part)

    def solved(hessians: Array, gradients: Array) -> Array:
        return solve_ridge(hessians, gradients, ridge)

    name = "class Hessians and gradients"
    return array_namespace(w).concat([accountant.publish(name, part, solved) for part in parts])


def negative_weight(classes: int) -> Fraction:
    """α, such that the other classes' rows together weigh 1.5 times a class's own."""
    return min(Fraction(1), Fraction(3, 2 * (classes - 1)))


def spread_of(classes: int) -> float:
    return class_spread(negative_weight(classes), classes)


def safe_ridge(scale: float, width: int, count: float) -> float:
    """A λ that keeps matrix + noise + λI well conditioned, with no projection.

    Symmetric noise has an eigenvalue below −scale·(√(2·width) + t) with probability at most
    e^(−t²/2). This is 1.5 times the bound at t = 4, plus room for the matrix's own rounding.
    """
    return 1.5 * scale * (math.sqrt(2 * width) + 4) + 1e-5 * count


def class_ranges(rows: Rows) -> list[range]:
    most = max(1, PART_ENTRIES // rows.width**2)
    count = math.ceil(rows.classes / math.ceil(rows.classes / most))
    return [range(k, min(k + count, rows.classes)) for k in range(0, rows.classes, count)]


def curved_rows(rows: Rounded, w: Array, scale: Array) -> Iterator[Array]:
    """For each class, rows g for which g gᵀ is p(1 − p) x xᵀ, with B for 1/4."""
    curvatures = _curvatures(rows, w, scale)
    return (weighted_rows(rows, curvatures[k, :]) for k in range(w.shape[0]))


def _probabilities(rows: Rounded, w: Array, scale: Array) -> Array:
    return sigmoid(logits(integer_product(w, rows.q.mT), rows, scale) + LOGIT_OFFSET)


@compiled
def _curvatures(rows: Rounded, w: Array, scale: Array) -> Array:
    p = _probabilities(rows, w, scale)
    return 4 * p * (1 - p)


@compiled
def errors(rows: Rounded, w: Array, scale: Array, first: int) -> Array:
    """For each class from `first` on, the r for which r q is (p − y) x, with B for 1."""
    xp, longest = array_namespace(w), longest_entries(rows)
    y = one_hot(rows.labels - first, w.shape[0], like=scale).mT
    r = dithered(
        (_probabilities(rows, w, scale) - y) * longest, rows.phases + first % PHASES * GOLDEN
    )
    return as_bytes(xp.minimum(r, longest))


@compiled
def _stepped(w: Array, direction: Array, rate: float) -> Array:
    return w - rate * direction
