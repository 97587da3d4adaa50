"""refimpl's answer to each subject, in that subject's signature, on any array type.

All but `laplace`, `integer_laplace` and `exponential` call the code that refimpl runs for its
users. The classes are `refimpl.PrivacyEncoder`, `refimpl.NoiseLayer` and
the sanitizers of `refimpl.dp_transfer`.

Examples
--------
>>> from refimpl.testing import reference
>>> round(reference.epsilon(noise_multiplier=10.0, steps=100, delta=1e-5), 3)
4.377
"""

import math
from collections.abc import Iterator

import numpy as np
from array_api_compat import array_namespace

from refimpl import checks
from refimpl.accounting import calibrate_noise as calibration
from refimpl.accounting import gaussian_epsilon, sampled_epsilon
from refimpl.algorithms import descent_to_delete
from refimpl.algorithms.rounding import clipped_residuals
from refimpl.dispatch import Array, backend_of, constant, to_host, working_dtype
from refimpl.linear.algebra import one_hot
from refimpl.mechanisms import NoiseKey, clip_rows, noisy, poisson_batches, project_psd
from refimpl.mechanisms.keys import next_generator
from refimpl.mechanisms.noise import cipher_words, rounded_gaussian

__all__ = [
    "calibration",
    "certificate_noise",
    "clip_rows",
    "clipped_gradient_sum",
    "epsilon",
    "exponential",
    "integer_laplace",
    "integer_noise",
    "laplace",
    "low_bits",
    "noise",
    "project_psd",
    "removal",
    "sampled_epsilon",
    "sampler",
    "softmax_removal",
]


def epsilon(noise_multiplier: float, steps: int, delta: float) -> float:
    """The ε of `steps` Gaussian releases, with noise of `noise_multiplier` sensitivities each."""
    return gaussian_epsilon(math.sqrt(steps) / noise_multiplier, delta)


def sampler(n: int, sampling_rate: float, steps: int) -> Iterator[Array]:
    """`refimpl.poisson_batches`, keyed by the operating system."""
    return poisson_batches(n, sampling_rate, steps, NoiseKey())


def laplace(x: Array, scale: float) -> Array:
    """Add Laplace noise in float64. For an L1 sensitivity Δ, ε is Δ/`scale`, in real numbers.

    Nothing in refimpl uses it: in floats, the last bits of Laplace noise can reveal `x`.
    """
    xp, scale = array_namespace(x), checks.non_negative("scale", scale)
    draws = next_generator(NoiseKey()).laplace(0.0, scale, x.shape)
    with backend_of(x).full_precision():
        wide = xp.astype(x, xp.float64)
        return xp.astype(wide + constant(draws, like=wide), x.dtype)


def noise(x: Array, scale: float) -> Array:
    """`refimpl.noisy`, keyed by the operating system."""
    return noisy(x, scale, NoiseKey())


low_bits = noise


def integer_noise(x: Array, scale: float) -> Array:
    """Add to integers the rounded Gaussian noise that a fit adds to its exact sums."""
    words, scale = cipher_words(next_generator(NoiseKey())), checks.positive("scale", scale)
    return x + constant(rounded_gaussian(math.prod(x.shape), scale, words).reshape(x.shape), like=x)


def integer_laplace(x: Array, scale: float) -> Array:
    """Add discrete Laplace noise to integers, as the difference of two geometric draws."""
    chance = -math.expm1(-1 / checks.positive("scale", scale))
    first, second = next_generator(NoiseKey()).geometric(chance, (2, *x.shape))
    return x + constant(first - second, like=x)


def exponential(scores: Array, epsilon: float, sensitivity: float) -> Array:
    """An index for each row of scores: the largest, after Gumbel noise. It is a NumPy array."""
    scale = 2 * checks.positive("sensitivity", sensitivity) / checks.positive("epsilon", epsilon)
    draws = next_generator(NoiseKey()).gumbel(0.0, scale, scores.shape)
    return np.argmax(to_host(scores) + draws, axis=-1)


def clipped_gradient_sum(w: Array, x: Array, y: Array, max_norm: float) -> Array:
    """Sum the rows' softmax gradients at `w`, each clipped to `max_norm`, which is public.

    Adding or removing a row moves the result by at most `max_norm` (Frobenius), up to rounding.
    The residuals are `PrivateClassifier`'s, which then rounds them to int8 for its exact sum.
    """
    xp, dtype = array_namespace(w, x), w.dtype
    with backend_of(x).full_precision():
        w, x = (xp.astype(a, working_dtype(a)) for a in (w, x))
        is_own = xp.astype(one_hot(y, w.shape[0], like=x, axis=0), xp.bool)
        # A row's gradient is the outer product of its residual and itself.
        bounds = max_norm / xp.clip(xp.linalg.vector_norm(x, axis=1), min=1e-30)
        wrong, own = clipped_residuals(w @ x.mT, is_own, bounds, bounds)
        return xp.astype(xp.where(is_own, -own, wrong) @ x, dtype)


def removal(w: Array, x: Array, y: Array, forget_indices: Array, l2_reg: float) -> Array:
    """`RemovableClassifier`'s solver for squared loss, before the noise that certifies it."""
    return _solved("squared", w, x, y, forget_indices, l2_reg, radius=None)


def softmax_removal(
    w: Array, x: Array, y: Array, forget_indices: Array, l2_reg: float, radius: float
) -> Array:
    """`RemovableClassifier`'s solver for logistic loss, before the noise that certifies it."""
    return _solved("logistic", w, x, y, forget_indices, l2_reg, radius)


def certificate_noise(w: Array, radius: float, epsilon: float, delta: float) -> tuple[Array, float]:
    """The weights that `RemovableClassifier` publishes for `w`, and its certificate's σ."""
    sigma = descent_to_delete.noise_scale(checks.positive("radius", radius), epsilon, delta)
    return descent_to_delete.publish(w, sigma, NoiseKey()), sigma


def _solved(
    loss: str, w: Array, x: Array, y: Array, gone: Array, l2_reg: float, radius: float | None
) -> Array:
    """With no `radius`, about as near as float64 can measure."""
    xp, kept = array_namespace(w, x), np.delete(np.arange(x.shape[0]), to_host(gone))
    with backend_of(x).full_precision():
        x, y = (xp.take(a, constant(kept, y, xp.int32), axis=0) for a in (x, y))
        rows = descent_to_delete.LabelledRows(
            xp.astype(x, working_dtype(x)), xp.astype(y, xp.int32)
        )
        if radius is None:
            # The size of the gradient's terms, since the optimum is no longer than 1/√λ.
            length, root = math.sqrt(float(xp.max(xp.vecdot(rows.x, rows.x)))), math.sqrt(l2_reg)
            radius = 32 * math.ulp(1.0) * (length + length**2 / root + root) / l2_reg
        objective = descent_to_delete.Objective([rows], len(kept), loss, l2_reg)
        solution = descent_to_delete.solve(objective, xp.astype(w, xp.float64), radius)
        return xp.astype(solution.w, w.dtype)
