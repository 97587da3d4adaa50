"""Which token lies under a noisy vector, by Bayes' rule over the table of token embeddings.

A `NoiseLayer` sends z = c[t] + N(0, σ²I), where c[t] is the embedding of token t, clipped. Given z,
token t has the weight prior[t]·exp(−‖z − c[t]‖²/2σ²). The mean of the embeddings under these
weights, the posterior mean, is the estimate from z with the least squared error.

All of this is post-processing: it reads z, and otherwise only what is public.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from array_api_compat import array_namespace, device

from refimpl.dispatch import Array

_SCORES_AT_A_TIME = 2**22
_MIN_LOG_WEIGHT = -40.0  # smaller weights would give subnormal products, which are slow
_MIN_VARIANCE = 1e-20  # its inverse, times a squared norm, still fits in float32


class Mixture(NamedTuple):
    """How a noisy vector is distributed: one Gaussian for each token."""

    table: Array  # each token's embedding, not clipped
    log_prior: Array
    sigma: Array  # this and `max_norm` have no axes
    max_norm: Array

    @classmethod
    def of(cls, table: Array, prior: Array, sigma: float, max_norm: float) -> "Mixture":
        """`prior` is a NumPy array. It joins the table, on its device and in its dtype."""
        xp, parts = array_namespace(table), (np.log(prior), sigma, max_norm)
        return cls(table, *(xp.asarray(p, dtype=table.dtype, device=device(table)) for p in parts))


def token_prior(counts: Array) -> Array:
    """Each token's probability. Unseen tokens share the mass of those seen once (Good-Turing)."""
    unseen = counts == 0
    smoothed = np.where(unseen, max(np.sum(counts == 1), 1) / max(unseen.sum(), 1), counts)
    smoothed = np.where(unseen, np.minimum(smoothed, 0.5), smoothed)
    return smoothed / smoothed.sum()


def posterior_mean(noisy: Array, mixture: Mixture, at_once: bool = False) -> Array:
    """The expected embedding under each of at least one row. With σ = 0 it is the row itself."""
    xp = array_namespace(noisy)
    means = [weighted_mean(part, mixture.table) for part in log_weights(noisy, mixture, at_once)]
    return xp.where(mixture.sigma > 0, xp.concat(means), noisy)


def log_weights(noisy: Array, mixture: Mixture, at_once: bool = False) -> Iterator[Array]:
    """Each token's log weight, up to a term in the row alone, for a few rows at a time."""
    xp, count = array_namespace(noisy), noisy.shape[0]
    table, log_prior, sigma, max_norm = mixture
    norms = xp.linalg.vector_norm(table, axis=1)
    shrink = max_norm / xp.maximum(norms, max_norm)  # c[t] = shrink[t]·table[t]
    precision = 1 / xp.clip(sigma * sigma, _MIN_VARIANCE)
    slope, offset = precision * shrink, log_prior - precision * (shrink * norms) ** 2 / 2
    size = max(1, _SCORES_AT_A_TIME // table.shape[0])
    parts: Iterable[Array] = [noisy]
    if not at_once:
        parts = (noisy[start : min(start + size, count), :] for start in range(0, count, size))
    for part in parts:
        yield part @ table.mT * slope + offset


def weighted_mean(logits: Array, table: Array) -> Array:
    """For each row of log weights, the mean of the table's rows."""
    xp = array_namespace(logits)
    floor = xp.full_like(logits[:, :1], _MIN_LOG_WEIGHT)
    weights = xp.exp(xp.maximum(logits - xp.max(logits, axis=1, keepdims=True), floor))
    return weights @ table / xp.sum(weights, axis=1, keepdims=True)
