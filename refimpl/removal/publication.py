"""Publishing weights with a certificate, and verifying them: once, for every kind of model."""

import math
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import array_namespace
from scipy.special import gammainccinv, gammaincinv, ndtri

from refimpl.algorithms import descent_to_delete
from refimpl.algorithms.descent_to_delete import Objective
from refimpl.dispatch import Array, to_host
from refimpl.mechanisms.keys import NoiseKey, is_seeded
from refimpl.removal.certificate import (
    Certificate,
    ClassWeight,
    Guarantee,
    VerificationError,
    check_certificate,
    guarantee_of,
    weights_hash,
    with_later_models,
)
from refimpl.removal.solving import noise_in

MECHANISMS = ("measured", "guo")
FALSE_ALARM = 1e-9
"""A sound model fails `verify` with at most this probability."""


class Publication(NamedTuple):
    weights: Sequence[Array]
    certificate: Certificate
    secret: bytes
    """The key of the certificate's hash of the rows."""
    salt: bytes
    """The key of its hash of the weights."""


def publish(guarantee: Guarantee, w: Array, key: NoiseKey, **model: Any) -> Publication:
    """Add the noise to a solver's `w`, and `certify` the result."""
    if guarantee.mechanism != "guo":  # whose noise is in its objective
        w = descent_to_delete.publish(w, guarantee.sigma, key)
    return certify(guarantee, w, key, **model)


def certify(
    guarantee: Guarantee,
    w: Array,
    key: NoiseKey,
    *,
    finfo: Any,
    names: list[Any],
    to_weights: Callable[[Array], Sequence[Array]],
    hash_rows: Callable[[bytes], str],
    class_weight: ClassWeight = (),
) -> Publication:
    """Draft the certificate of a `w` that has its noise from `key`. The ledger seals it.

    `to_weights` rounds `w` to the model's own arrays, whose dtype `finfo` describes and
    whose meaning `names` gives. It may change the model, since every check comes before it.
    `hash_rows` hashes the retained rows under a key.
    """
    if not float(array_namespace(w).max(abs(w))) < float(finfo.max):
        raise ValueError(f"the weights overflow {finfo.dtype}; use wider floats or a larger l2_reg")
    # Never from the seed, which would make them again after a removal has destroyed them.
    secret, salt = secrets.token_bytes(32), secrets.token_bytes(32)
    rows_sha256 = hash_rows(secret)
    weights = to_weights(w)
    certificate = Certificate(
        **vars(with_later_models(guarantee_of(guarantee))),
        ids=(),
        seeded=is_seeded(key),
        weights_sha256=weights_hash(names, weights, salt),
        rows_sha256=rows_sha256,
        previous_sha256=None,
        class_weight=class_weight,
    )
    return Publication(weights, certificate, secret, salt)


def verify(
    certificate: Certificate,
    matches: Mapping[str, bool],
    objective: Objective,
    w: Array,
    rounding: float,
    columns: Array = None,
) -> None:
    """Raise unless the published `w` could be the certificate's mechanism at work on `objective`.

    `rounding` bounds how far storing the weights has moved them. `objective_on` gives `columns`.
    """
    check_certificate(certificate, matches)
    what, noise, slack = noise_in(objective, w, certificate, rounding, columns)
    require_noise(what, noise, certificate.sigma, slack)


def rounding_bound(weights: Iterable[Array], eps: float) -> float:
    """For weights stored at the relative precision `eps`; 1e-4 covers float16's subnormals."""
    sizes = (np.linalg.norm(np.abs(to_host(part), dtype=np.float64) + 1e-4) for part in weights)
    return eps * math.hypot(*sizes)


def require_noise(what: str, residual: Array, sigma: float, slack: float) -> None:
    """Raise unless `residual` could be N(0, σ²I) plus a vector of norm at most `slack`."""
    values = np.abs(to_host(residual))
    size, tail = math.sqrt(np.sum(values**2)), FALSE_ALARM / 4
    # The norm follows a chi distribution.
    low = sigma * math.sqrt(2 * gammaincinv(values.size / 2, tail)) - slack
    high = sigma * math.sqrt(2 * gammainccinv(values.size / 2, tail)) + slack
    if not low <= size <= high:
        raise VerificationError(
            f"{what} is {size:.6g}, but the certificate allows {max(low, 0):.6g} to {high:.6g}"
        )
    # One wrong weight hides in the norm of thousands.
    if values.max() > (most := slack - sigma * ndtri(tail / values.size)):
        raise VerificationError(
            f"{what} is {values.max():.6g} in one entry, but the certificate allows {most:.6g}"
        )
