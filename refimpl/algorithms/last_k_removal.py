"""Certified removal from a network's last k layers: solve them to near the optimum, and add noise.

It joins two papers. Golatkar, Achille, Ravichandran, Polito and Soatto, "Mixed-Privacy Forgetting
in Deep Networks" (arXiv 2012.13431), expand a network to first order around weights that never saw
the rows, and train only the linear term. Neel, Roth and Sharifi-Malvajerdi, "Descent-to-Delete"
(arXiv 2007.02923), forget by descending to near the new optimum and adding Gaussian noise.

The model. A row's features φ(θ) are the input of the head (W, b). θ are the weights of the k − 1
blocks before the head, and θ₀ their pretrained values. With u = θ − θ₀, the row's logits are

    z = W φ(θ₀) + b + W₀ · ∂φ/∂θ(θ₀) · u,

where W₀ is the fixed matrix `public_head`. For k = 1 there is no u and no last term. The weights w
are one flat vector: the matrix (W | b) row by row, and then u. On the n retained rows,

    F(w) = mean loss(z, y) + (λ/2)‖w‖².

| loss       | several logits              | one logit, with y in {0, 1} |
|------------|-----------------------------|-----------------------------|
| "squared"  | ½‖z − onehot(y)‖²           | ½(z − (2y − 1))²            |
| "logistic" | −log softmax(z)[y]          | log(1 + exp(z)) − yz        |

The algorithm is `publish`, for a fit, an addition and an erasure alike. It never sees a forgotten
row, and keeps nothing between calls.

    start     from zero, or from the last published weights
    solve     until ‖∇F(w)‖ ≤ λr, measured in float64; if that is not reached, raise
    publish   w + N(0, σ²I), with σ = 2r/μ

μ is the largest number with Φ(μ/2 − ε/μ) − e^ε Φ(−μ/2 − ε/μ) ≤ δ. A Gaussian release whose
sensitivity is μ times its noise is μ-GDP, and this is its exact (ε, δ).

Sensitivity. z is linear in w and each loss is convex in z, so F is λ-strongly convex. It has one
optimum w*, and ‖w − w*‖ ≤ ‖∇F(w)‖/λ. So two solves on the same rows end within 2r of each other,
whatever their starts and their solvers. The solver only proposes, and need not be checked. The
rounding of float64 in the measurement is taken to be far below λr. Taken on trust from other files
are `calibrate_mu`, which gives μ, `add_noise`, and plain arithmetic such as `softmax`.

Theorem. Take two runs with the same settings, which retain the same rows from an erasure on, and
may have had any rows before it. (One of them may begin there, with a fit.) If no solve fails, all
the weights that they publish from that erasure on are together (ε, δ)-indistinguishable.

Proof. Fix the noise before the erasure. At the erasure both runs have the same F, so they add
N(0, σ²I) to points that are at most 2r apart. That is μ-GDP, with μ = 2r/σ. Each later model is
the same function in both runs of the last published one, the retained rows and fresh noise. That
is post-processing, and so is rounding the weights to a model's dtype. ∎

Public: θ₀ and all the layers before, none of which may have seen the rows; W₀; the head's shape;
the loss, λ, r, ε and δ. The key of the noise is secret. "The same rows" means the same features,
so the caller must compute them alike in both runs, in the same batches and on the same device.
Not covered: someone who also holds a model from before the erasure; and the time that a solve
takes, or that it fails, since both depend on its start.

| Golatkar et al.        | Neel et al.                  | here                                    |
|------------------------|------------------------------|-----------------------------------------|
| core weights w_c       |                              | θ₀, and the layers before               |
| user weights w_u       | parameters θ                 | w                                       |
| ∇f at w_c              |                              | `FeatureRows`: φ(θ₀), and a `Jacobian`  |
| the regularised loss   | the loss on the current data | F, a `Problem`                          |
|                        | strong convexity m           | λ, `l2_reg`                             |
|                        | the distance that σ hides    | 2r, twice `radius`                      |

Departures, each with its reason:

- Only the last layers are linearised, so the rest of the network runs once, not at each iteration.
- The core's own output is left out of z, and the derivative goes through W₀ and not through the
  model's own head, because that head has usually seen the rows.
- Golatkar et al. use squared loss. Logistic loss is convex in w too, so we allow both.
- They take an approximate Newton step, add noise, and bound the information that remains. We
  descend, as Neel et al. do, because that gives an (ε, δ).
- Neel et al. fix the number of gradient steps, and derive the distance from Lipschitz and
  smoothness constants and n. We fix r and measure the distance. So the features may have any norm,
  a request may remove any number of rows, and any solver will do.
- Their guarantee is for one model. Ours covers the later ones, since no un-noised w is kept.
- Their σ comes from a tail bound. Ours comes from the exact Gaussian curve, and is smaller.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from array_api_compat import array_namespace

from refimpl.accounting import calibrate_mu
from refimpl.algorithms.descent_to_delete import (
    ConvergenceError,
    LabelledRows,
    Objective,
    Point,
    minimise,
)
from refimpl.dispatch import Array
from refimpl.linear.algebra import gram, norm, one_hot, sigmoid, softmax
from refimpl.mechanisms.keys import NoiseKey
from refimpl.mechanisms.noise import add_noise

_ATTEMPTS = 60


class Jacobian(NamedTuple):
    """∂φ/∂θ at θ₀ for some rows, as two products. Each computes in the dtype of its argument."""

    jvp: Callable[[Array], Array]
    """From u to the change in each row's φ, of shape (rows, features)."""
    vjp: Callable[[Array], Array]
    """The transpose of `jvp`."""
    head: Array
    """W₀, of shape (outputs, features)."""


class FeatureRows(NamedTuple):
    """Some labelled rows, as a linear map from w to their logits, of shape (outputs, rows)."""

    x: Array
    """φ(θ₀) of each row, with a last column of ones if the head has a bias."""
    labels: Array
    jacobian: Jacobian | None = None
    """None for k = 1."""

    def cast(self, dtype: Any) -> Self:
        return self._replace(x=array_namespace(self.x).astype(self.x, dtype, copy=False))

    def logits(self, w: Array) -> Array:
        xp, width = array_namespace(w), self.x.shape[1]
        if self.jacobian is None:
            return xp.reshape(w, (-1, width)) @ self.x.mT
        jvp, _, public = self.jacobian
        size = public.shape[0] * width
        head, u = xp.reshape(w[:size], (-1, width)), w[size:]
        return head @ self.x.mT + xp.astype(public, w.dtype) @ jvp(u).mT

    def pull_back(self, residuals: Array) -> Array:
        """The transpose of `logits`."""
        xp = array_namespace(residuals)
        head = xp.reshape(residuals @ self.x, (-1,))
        if self.jacobian is None:
            return head
        _, vjp, public = self.jacobian
        return xp.concat([head, vjp(residuals.mT @ xp.astype(public, residuals.dtype))])

    def squares(self) -> Array:
        return array_namespace(self.x).vecdot(self.x, self.x)


class Problem(NamedTuple):
    """F. Whole arrays are one part: `Problem([FeatureRows(x, y)], outputs, loss, l2_reg)`."""

    parts: Sequence[FeatureRows]
    outputs: int
    loss: str
    l2_reg: float

    @property
    def rows(self) -> int:
        return sum(part.x.shape[0] for part in self.parts)


def public_head(outputs: int, features: int) -> Array:
    """W₀, on the host: uniform, as a new linear layer is, from a stream that never changes."""
    bound = features**-0.5
    return np.random.RandomState(0).uniform(-bound, bound, (outputs, features))


def gradient(problem: Problem, w: Array) -> Array:
    """∇F at float64 weights, in float64."""
    xp = array_namespace(w)
    total = xp.zeros_like(w)
    for narrow in problem.parts:
        part = narrow.cast(xp.float64)
        total = total + part.pull_back(_residuals(part.logits(w), part.labels, problem.loss))
    return total / problem.rows + problem.l2_reg * w


def _residuals(z: Array, labels: Array, loss: str) -> Array:
    """The derivative of each row's loss by its logits."""
    if z.shape[0] == 1:
        y = array_namespace(z).astype(labels, z.dtype)
        return sigmoid(z) - y if loss == "logistic" else z - (2 * y - 1)
    targets = one_hot(labels, z.shape[0], like=z, axis=0)
    return (softmax(z, axis=0) if loss == "logistic" else z) - targets


def solve(problem: Problem, start: Array, radius: float) -> Array:
    """Float64 weights within `radius` of the optimum. It returns only what it has measured."""
    w, slope, hint = start, gradient(problem, start), None
    tolerance = problem.l2_reg * radius
    for attempt in range(_ATTEMPTS):
        if norm(slope) <= tolerance:
            return w
        proposal, hint = _propose(problem, w, slope, tolerance, attempt, hint)
        if proposal is None:
            break
        if math.isfinite(norm(measured := gradient(problem, proposal))):
            w, slope = proposal, measured
    raise ConvergenceError(
        f"the solver could not reach the radius {radius:g}, only "
        f"{norm(slope) / problem.l2_reg:.3g}; nothing was changed. Use a larger l2_reg or radius"
    )


def publish(
    problem: Problem, start: Array, radius: float, epsilon: float, delta: float, key: NoiseKey
) -> Array:
    """The weights to publish. `start` is zero or the last published weights, in float64."""
    sigma = math.nextafter(2 * radius / calibrate_mu(epsilon, delta), math.inf)
    return add_noise(solve(problem, start, radius), sigma, key)


def noise_in(published: Array, problem: Problem, radius: float) -> tuple[Array, float]:
    """For verifying: an estimate of the noise in published weights, and a bound on its error."""
    solved = solve(problem, array_namespace(published).zeros_like(published), radius)
    return published - solved, 2 * radius


def shortest_optimum(problem: Problem) -> Array:
    """For λ = 0, squared loss and k = 1: one Newton step from zero, by the pseudo-inverse.

    F is then not strongly convex, so nothing above applies, and nothing is certified.
    """
    xp = array_namespace(problem.parts[0].x)
    hessian: Array = sum(gram(part.cast(xp.float64).x) for part in problem.parts) / problem.rows
    zero = xp.concat([xp.zeros_like(hessian[0, :])] * problem.outputs)
    slopes = xp.reshape(gradient(problem, zero), (problem.outputs, -1))
    return xp.reshape(-slopes @ xp.linalg.pinv(hessian), (-1,))


# No guarantee rests on what follows. It restates F for the solver, whose loss is over classes.


def _propose(
    problem: Problem, w: Array, slope: Array, tolerance: float, attempt: int, hint: Any
) -> tuple[Array | None, Any]:
    xp, (parts, outputs, loss, l2_reg), shape = array_namespace(w), problem, w.shape
    maps: Any = [_TwoClasses(*part) for part in parts] if outputs == 1 else parts
    if outputs > 1 and parts[0].jacobian is None:  # the solver is quicker on a plain matrix
        maps = [LabelledRows(part.x, part.labels) for part in parts]
        w, slope = xp.reshape(w, (outputs, -1)), xp.reshape(slope, (outputs, -1))
    scale = 0.5 if outputs == 1 and loss == "squared" else 1.0
    objective = Objective(maps, problem.rows, loss, scale * l2_reg, outputs=outputs)
    w, hint = minimise(Point(w, scale * slope), objective, scale * tolerance, attempt, hint)
    return None if w is None else xp.reshape(xp.astype(w, xp.float64), shape), hint


class _TwoClasses(FeatureRows):
    """One logit z as −z/2 and z/2. Their logistic loss is z's, and their squared loss half z's."""

    def logits(self, w: Array) -> Array:
        z = super().logits(w)
        return array_namespace(z).concat([-z, z]) / 2

    def pull_back(self, residuals: Array) -> Array:
        return super().pull_back((residuals[1:, :] - residuals[:1, :]) / 2)
