"""The default mechanism, "measured": descend to near the optimum, then add Gaussian noise.

This is the perturbed gradient descent of Neel, Roth and Sharifi-Malvajerdi, "Descent-to-Delete:
Gradient-Based Methods for Machine Unlearning" (arXiv 2007.02923), in the form that keeps a secret
state. The authors' code (github.com/sethneel/ml_data_deletion) has it as Algorithm 1. The objective
on the retained rows,

    F(w) = mean c·loss + (λ/2)‖w‖²,

is λ-strongly convex, so any w is within ‖∇F(w)‖/λ of the one optimum. Here c > 0 is the weight of a
row's class, by default 1. It is fixed before any row is seen, so F depends on the retained rows
alone. It changes the loss's Lipschitz and smoothness constants, but nothing below uses those.

    fit       descend from zero until ‖∇F(w)‖/λ ≤ r
    forget    drop the rows, and descend from the last un-noised w until ‖∇F(w)‖/λ ≤ r
    add       append the rows, and descend from the last published w until ‖∇F(w)‖/λ ≤ r
    publish   w + N(0, σ²I), with σ = 2r/μ

A model that forgot some rows and a model that never saw them are both within r of one optimum,
whatever path led there. The sensitivity is therefore 2r, and the noise makes the two
(ε, δ)-indistinguishable. The settings, the width and the class list are public.

| Neel et al.                   | here                                               |
|-------------------------------|----------------------------------------------------|
| the loss on the current data  | F, an `Objective`                                  |
| its strong convexity m        | λ, `l2_reg`                                        |
| the secret parameters θ       | `solver.w`                                         |
| learning, and unlearning      | `solve`, and `remove`                              |
| the publishing function       | `add_noise`                                        |
| the distance Δ that σ hides   | 2r, twice `radius`                                 |
| the steps an update, I        | none: a solver runs until it has measured r        |

Departures:

- The paper fixes I, and derives Δ from the loss's Lipschitz and smoothness constants and the
  number of rows. We fix r and measure the distance. So the rows may have any norm, and one
  request may remove any number of them. If r is not reached, we raise.
- Since only the measurement counts, any solver will do. Ours use conjugate gradients or Newton
  steps, which need far fewer passes than gradient descent, and do not project onto a bounded set.
- The paper's σ is Δ/(√2·(√(ln(1/δ) + ε) − √ln(1/δ))). Ours is Δ/μ, where μ is the largest ratio of
  sensitivity to noise that the exact Gaussian curve allows at (ε, δ). That needs less noise.
- The secret state is never saved. A loaded model descends from its published weights instead, as
  does one that has changed backend or lost half its rows. A torch model's last layers always start
  from the weights that they have. None needs more noise for that, since the distance is measured.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from array_api_compat import array_namespace

from refimpl.accounting import calibrate_mu
from refimpl.dispatch import Array
from refimpl.mechanisms.keys import NoiseKey
from refimpl.mechanisms.noise import add_noise
from refimpl.removal.certificate import Guarantee
from refimpl.removal.objective import Objective
from refimpl.removal.solvers import linearised
from refimpl.removal.solvers.logistic import LogisticSolver
from refimpl.removal.solvers.squared import SquaredSolver

_SOLVERS: dict[str, Any] = {"logistic": LogisticSolver, "squared": SquaredSolver}


def noise_scale(radius: float, epsilon: float, delta: float) -> float:
    """σ = 2r/μ, rounded up."""
    return math.nextafter(2 * radius / calibrate_mu(epsilon, delta), math.inf)


@dataclass(frozen=True)
class DescentToDelete:
    guarantee: Guarantee
    RESIDUAL = "the weights' distance from the optimum"

    def solve(self, objective: Objective, start: Array, key: NoiseKey | None = None) -> Any:
        """A solver whose weights `w` are within r of the optimum. It draws no noise."""
        if isinstance(objective, linearised.LinearisedObjective):
            return linearised.solve(objective, self._radius, start)
        return _SOLVERS[objective.loss].solve(objective, self._radius, start)

    def remove(self, solver: Any, positions: Array, key: NoiseKey) -> Any:
        """The same for the rows that remain, starting from the solver's un-noised weights."""
        return solver.without(positions)

    def add_noise(self, w: Array, key: NoiseKey) -> Array:
        return add_noise(w, self.guarantee.sigma, key)

    def residual(self, objective: Objective, w: Array, rounding: float) -> tuple[Array, float]:
        """The noise in published weights, and a bound on the error of that estimate."""
        solved = self.solve(objective, array_namespace(w).zeros_like(w)).w
        point = replace(objective, keeps_logits=False).measure(solved)
        return w - solved, self._radius + objective.distance_bound(point) + rounding

    @property
    def _radius(self) -> float:
        assert self.guarantee.radius is not None
        return self.guarantee.radius
