"""The privacy curve of Gaussian releases, rounded to the safe side.

A release adds N(0, σ²) noise to a value that one person can move by at most Δ in the L2 norm.
With μ = Δ/σ, and Φ the standard normal distribution function, it is (ε, δ)-private exactly when
δ is at least

    δ(ε) = Φ(−ε/μ + μ/2) − e^ε Φ(−ε/μ − μ/2).

This is equation 6, in Theorem 8, of Balle and Wang (2018, arXiv 1805.06530), and Corollary 2.13
of Dong, Roth and Su (arXiv 1905.02383). By the latter's Corollary 3.3, several releases are
together as private as one with μ² = Σμᵢ².

| Balle and Wang    | Dong, Roth and Su | here                                    |
|-------------------|-------------------|-----------------------------------------|
| Δ/σ               | μ                 | `mu`                                    |
| ε, δ              | ε, δ(ε)           | `epsilon`, `delta` or `gaussian_delta`  |
| Φ                 | Φ                 | SciPy's `log_ndtr`, which gives ln Φ    |
| Algorithm 1's σ   |                   | Δ / `calibrate_mu(epsilon, delta)`      |

There are three departures from the papers.

- The curve is computed as a logarithm, because e^ε can overflow and the two terms nearly cancel.
- An allowance for rounding is added to ln δ, so that no result claims too much privacy.
- Algorithm 1 changes variables and searches in one of two cases. Here μ itself is bisected down
  to neighbouring floats, and the safe one is kept, so one search also serves to find ε.

A guarantee also limits the best test of whether one person's data was used.
The test's *detection rate* is its chance of saying yes when the answer is yes, given its chance α
of saying yes when it is no. Its *accuracy* is its chance of being right when both answers are
equally likely. Every figure is an upper bound, also after rounding.

| guarantee | detection rate                          | accuracy             |
|-----------|-----------------------------------------|----------------------|
| μ-GDP     | Φ(Φ⁻¹(α) + μ)                           | Φ(μ/2)               |
| (ε, δ)    | min(e^ε α + δ, 1 − e^−ε (1 − δ − α))    | (e^ε + δ)/(e^ε + 1)  |

The first line is the likelihood-ratio test of N(0, 1) against N(μ, 1), which no test beats. The
second applies the definition of (ε, δ) to the answer yes and to the answer no.
"""

import math
import sys
from collections.abc import Callable
from typing import NamedTuple

from refimpl import checks

FALSE_ALARMS = 0.05
"""The α at which detection rates are given."""
_ROUND_UP = 1 + 1e-12
_ROUNDING = 32 * sys.float_info.epsilon


def gaussian_delta(mu: float, epsilon: float) -> float:
    """Return the δ that `mu` gives at `epsilon`. It is never below the true value.

    Parameters
    ----------
    mu
        The sensitivity divided by the standard deviation of the noise. It may be infinite.
    epsilon
        The ε of the guarantee, from 0.

    Examples
    --------
    >>> from refimpl.accounting import gaussian_delta
    >>> round(gaussian_delta(mu=1.0, epsilon=1.0), 4)
    0.1269
    """
    epsilon = checks.non_negative("epsilon", epsilon)
    if mu == math.inf:
        return 1.0
    mu = checks.non_negative("mu", mu)
    if mu == 0:
        return 0.0
    return min(1.0, math.nextafter(math.exp(min(_log_delta(mu, epsilon), 0.0)), math.inf))


def gaussian_epsilon(mu: float, delta: float) -> float:
    """Return the ε that `mu` gives at `delta`. It is never below the true value.

    Parameters
    ----------
    mu
        The sensitivity divided by the standard deviation of the noise. It may be infinite.
    delta
        The δ of the guarantee, strictly between 0 and 1.

    Examples
    --------
    >>> from refimpl.accounting import gaussian_epsilon
    >>> round(gaussian_epsilon(mu=1.0, delta=1e-5), 3)
    4.377
    """
    log_delta = math.log(checks.probability("delta", delta))
    if mu == math.inf:
        return math.inf
    mu = checks.non_negative("mu", mu)
    if mu == 0 or _log_delta(mu, 0.0) <= log_delta:
        return 0.0
    return last_safe(
        lambda epsilon: _log_delta(mu, epsilon) <= log_delta,
        safe=rdp_epsilon(mu, delta),
        unsafe=0.0,
    )


def calibrate_mu(epsilon: float, delta: float) -> float:
    """Return the largest μ, to within rounding, whose `gaussian_epsilon` is at most `epsilon`.

    Parameters
    ----------
    epsilon, delta
        The guarantee to meet. A release of sensitivity Δ then needs noise of scale Δ/μ.

    Examples
    --------
    >>> from refimpl.accounting import calibrate_mu
    >>> round(1 / calibrate_mu(epsilon=1.0, delta=1e-5), 2)  # the noise for a sensitivity of 1
    3.73
    """
    epsilon = checks.positive("epsilon", epsilon)
    log_delta = math.log(checks.probability("delta", delta))
    too_large = 1.0
    while _log_delta(too_large, epsilon) <= log_delta:
        too_large *= 2
    mu = last_safe(lambda mu: _log_delta(mu, epsilon) <= log_delta, safe=0.0, unsafe=too_large)
    return back_off(mu, lambda mu: gaussian_epsilon(mu, delta) <= epsilon)


def rdp_epsilon(mu: float, delta: float) -> float:
    """The looser ε that Rényi DP gives at its best order: μ²/2 + μ√(2 ln(1/δ))."""
    return mu * (mu / 2 + math.sqrt(-2 * math.log(delta))) * (1 + _ROUNDING)


def rdp_mu(epsilon: float, delta: float) -> float:
    """The inverse of `rdp_epsilon`, in the form that does not cancel."""
    tail = math.sqrt(-2 * math.log(delta))
    return 2 * epsilon / (tail + math.sqrt(tail**2 + 2 * epsilon))


def back_off(value: float, is_safe: Callable[[float], bool]) -> float:
    """Lower `value` by growing multiples of the rounding error until it is safe, or zero."""
    margin = _ROUNDING
    while value > 0 and not is_safe(value):
        value = max(0.0, value * (1 - margin))
        margin *= 2
    return value


def _log_delta(mu: float, epsilon: float) -> float:
    """An upper bound on ln δ(ε), above it by the rounding error alone."""
    from scipy.special import log_ndtr

    first = float(log_ndtr(-epsilon / mu + mu / 2))
    second = float(log_ndtr(-epsilon / mu - mu / 2))
    if second == -math.inf:
        return first
    error = _ROUNDING * (1 + epsilon - first - second)
    log_ratio = min(epsilon + second - first, 0.0) - error
    return first + math.log(-math.expm1(log_ratio)) + error


def last_safe(is_safe: Callable[[float], bool], safe: float, unsafe: float) -> float:
    """Bisect to neighbouring floats. A library's root finder may end on either side."""
    while (middle := safe / 2 + unsafe / 2) not in (safe, unsafe):
        if is_safe(middle):
            safe = middle
        else:
            unsafe = middle
    return safe


class BestTest(NamedTuple):
    detection_rate: float
    accuracy: float


def under_gaussian(mu: float) -> BestTest:
    from scipy.special import ndtr, ndtri

    return _rounded_up(ndtr(ndtri(FALSE_ALARMS) + mu), ndtr(mu / 2))


def under_epsilon(epsilon: float, delta: float) -> BestTest:
    odds = math.exp(-epsilon)  # e^ε could overflow
    by_yes = FALSE_ALARMS / odds + delta if odds else 1.0
    by_no = 1 - odds * (1 - delta - FALSE_ALARMS)
    return _rounded_up(min(by_yes, by_no), (1 + delta * odds) / (1 + odds))


def _rounded_up(*chances: float) -> BestTest:
    return BestTest(*(min(1.0, float(chance) * _ROUND_UP) for chance in chances))
