"""`method="adam"`: full-batch Adam on clipped softmax gradients.

This is the baseline that Mehta et al. (arXiv 2211.13403) call DP-Adam. It departs from theirs as
`feature_covariance` does: a softmax loss, centred unit rows, exact sums, and no step size to tune.
Its one release, at each step, is the sum of the gradients clipped to C (sensitivity C).
`private_descent.fit` makes the releases before and after `descend`.
"""

import math

from array_api_compat import array_namespace

from refimpl.algorithms.private_descent import Descent, Plan, zero_weights
from refimpl.algorithms.rows import Rows
from refimpl.dispatch import Array, compiled
from refimpl.mechanisms.releases import Accountant

STEPS = 40
MAX_NORM = 0.1
BETA1, BETA2 = 0.5, 0.99
LOGIT_NOISE = 2.0


def descend(rows: Rows, accountant: Accountant, plan: Plan) -> Descent:
    steps = plan.options.steps or STEPS
    share = plan.share / steps
    # Adam scales noise to a unit step, and unit steps add up to √steps.
    rate = LOGIT_NOISE / math.sqrt(steps)
    # Adam's own ε: far below the noise, it only guards the division.
    floor = 0.1 * accountant.scale(MAX_NORM, share) + 1e-8

    w = mean = square = zero_weights(rows)
    accountant.draw_ahead(plan.sums.gradient(w, MAX_NORM, plan.offsets), [share] * steps)
    for step in plan.options.track(range(1, steps + 1)):
        exact = plan.sums.gradient(w, MAX_NORM, plan.offsets)
        g = accountant.release("gradient", exact, MAX_NORM, share)
        settings = rate / (1 - BETA1**step), 1 - BETA2**step, floor
        w, mean, square = adam_step(w, mean, square, g, *settings)
    return Descent(w, plan.sums, offsets=plan.offsets)


@compiled
def adam_step(
    w: Array, mean: Array, square: Array, g: Array, rate: float, correction: float, floor: float
) -> tuple[Array, Array, Array]:
    """`rate` holds the mean's bias correction, and `correction` is the square's."""
    mean = BETA1 * mean + (1 - BETA1) * g
    square = BETA2 * square + (1 - BETA2) * g * g
    size = array_namespace(w).sqrt(square / correction) + floor
    return w - rate * mean / size, mean, square
