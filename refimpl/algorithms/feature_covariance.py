"""`method="feature_covariance"`: softmax descent, preconditioned by the noisy Gram matrix.

This is DP-FC of Mehta et al. (arXiv 2211.13403), `train_fc.py` in `dp_transfer`. For T steps:

    w ← w − η g (G + λI)⁻¹

| symbol | a noisy sum of         | sensitivity | in their code | here            |
|--------|------------------------|-------------|---------------|-----------------|
| G      | x xᵀ, released once    | 1           | `final_fc`    | `spectrum`      |
| g      | gradients clipped to C | C           | `final_grad`  | `g`             |
| C      |                        |             | `clip_norm`   | `MAX_NORM`      |
| η, λ   |                        |             | `lr`, `reg`   | `rate`, `ridge` |

Departures: the loss is softmax, not a sigmoid a class, because a row has one label. Rows are
centred and scaled to unit norm, so G needs no clipping. G's eigenvalues are shrunk, since a
projection would leave the noise's positive half in. η and λ follow from the noise, since tuning
them would cost privacy. The sums are exact integers. `private_descent.fit` makes the releases
before and after `descend`.
"""

import math

from refimpl.algorithms.private_descent import Descent, Plan, release_spectrum, zero_weights
from refimpl.algorithms.rows import Rows
from refimpl.dispatch import Array, compiled, constant
from refimpl.linear.algebra import product
from refimpl.mechanisms.releases import Accountant

STEPS = 20
MAX_NORM = 0.1
GRAM_SHARE = 0.05
LOGIT_NOISE = 1.7
RATE = 30.0  # times √K: more classes spread the curvature thinner


def descend(rows: Rows, accountant: Accountant, plan: Plan) -> Descent:
    steps, sums = plan.options.steps or STEPS, plan.sums
    share = (plan.share - GRAM_SHARE) / steps
    spectrum = release_spectrum(rows, sums, accountant, plan.people, GRAM_SHARE)
    rate = RATE * math.sqrt(rows.classes)
    # In the directions that G leaves to λ, the noise adds up to `LOGIT_NOISE`.
    ridge = rate * accountant.scale(MAX_NORM, share) * math.sqrt(steps) / LOGIT_NOISE
    rates = constant(rate / (spectrum.values + ridge), rows.like)

    w = zero_weights(rows)
    accountant.draw_ahead(sums.gradient(w, MAX_NORM, plan.offsets), [share] * steps)
    for _ in plan.options.track(range(steps)):
        exact = sums.gradient(w, MAX_NORM, plan.offsets)
        g = accountant.release("gradient", exact, MAX_NORM, share)
        w = preconditioned_step(w, g, spectrum.vectors, rates)
    return Descent(w, sums, offsets=plan.offsets)


@compiled
def preconditioned_step(w: Array, g: Array, vectors: Array, rates: Array) -> Array:
    """w − g V diag(rates) Vᵀ. In this form the matrix stays positive definite when rounded."""
    return w - product(product(g, vectors) * rates, vectors.mT)
