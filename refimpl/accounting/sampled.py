"""The ε of Gaussian releases on Poisson-sampled batches, and the noise that meets an ε.

Each of T steps takes each row with probability q, and adds noise of σ sensitivities to a sum over
the batch. Two data sets are neighbours if one has a row more. At worst, a step then has to hide
(1 − q)·N(0, σ²) + q·N(1, σ²) from N(0, σ²). The result is the least of three upper bounds.

| bound | is the least |
|---|---|
| the privacy loss distribution | nearly always |
| Rényi DP at whole orders | where δ is below about 10⁻¹⁴·T, or ε is in the tens of thousands |
| the exact curve without sampling | at q = 1, and close to it |

The first is composed by a Fourier transform, whose rounding can lower δ, so an allowance for
that is taken off δ. It follows the usual model of rounding, with a margin; it is not a proof.
"""

import math
import sys

import numpy as np

from refimpl import checks
from refimpl.accounting import loss_distribution
from refimpl.accounting.gaussian import calibrate_mu, gaussian_delta, gaussian_epsilon

_MOST_STEPS = 10**15
_LEAST_NOISE = 0.01
_CALIBRATION = 1e-4
_ORDERS = np.unique(np.geomspace(2, 2**14, 160).round()).astype(int).tolist()


def sampled_epsilon(
    noise_multiplier: float, sampling_rate: float, steps: int, delta: float
) -> float:
    """Return an upper bound on the ε of DP-SGD with Poisson sampling, for adding or removing a row.

    It does not hold for shuffled batches, or for batches of a fixed size. It is never above the ε
    without sampling, and equals that at a rate of 1.

    Parameters
    ----------
    noise_multiplier
        The standard deviation of the noise on a batch's sum, divided by the clipping bound.
    sampling_rate
        The chance that a row is in a batch, as in `refimpl.poisson_batches`.
    steps
        The number of batches, empty ones included: from 1 to 10¹⁵.
    delta
        The δ of the guarantee, strictly between 0 and 1. Below about 10⁻¹³ × `steps`, the bound
        grows looser.

    Examples
    --------
    >>> from refimpl.accounting import sampled_epsilon
    >>> round(sampled_epsilon(1.25, sampling_rate=0.05, steps=200, delta=1e-5), 2)
    3.15
    """
    sigma = checks.positive("noise_multiplier", noise_multiplier)
    rate, steps = check_rate(sampling_rate), _check_steps(steps)
    delta = checks.probability("delta", delta)
    unsampled = gaussian_epsilon(math.sqrt(steps) / sigma, delta)
    if rate == 1:
        return unsampled
    # At ε = 0, δ is the total variation distance, which at most adds up over the steps.
    if steps * rate * gaussian_delta(1 / sigma, 0) * (1 + 4 * sys.float_info.epsilon) <= delta:
        return 0.0
    if unsampled in (0, math.inf):
        return unsampled
    bound = min(unsampled, _renyi_epsilon(sigma, rate, steps, delta))
    return loss_distribution.tighten(bound, sigma, rate, steps, delta)


def calibrate_noise(
    epsilon: float, delta: float, sampling_rate: float = 1, steps: int = 1
) -> float:
    """Return a noise multiplier whose `sampled_epsilon` is at most `epsilon`.

    It is within 0.01 % of the least such multiplier. With sampling, the search ends at 0.01.

    Parameters
    ----------
    epsilon, delta
        The guarantee to meet, for adding or removing a row.
    sampling_rate, steps
        As in `sampled_epsilon`.

    Examples
    --------
    >>> from refimpl.accounting import calibrate_noise
    >>> round(calibrate_noise(epsilon=3.15, delta=1e-5, sampling_rate=0.05, steps=200), 2)
    1.25
    """
    rate, steps = check_rate(sampling_rate), _check_steps(steps)
    mu = calibrate_mu(epsilon, delta)
    enough, margin = math.sqrt(steps) / mu if mu else math.inf, sys.float_info.epsilon
    while gaussian_epsilon(math.sqrt(steps) / enough, delta) > epsilon:
        enough, margin = enough * (1 + margin), 2 * margin
    if enough == math.inf:
        raise ValueError(f"no finite noise gives an epsilon of {epsilon} at a delta of {delta}")
    if rate == 1 or enough <= _LEAST_NOISE:
        return enough
    return _least_noise(float(epsilon), float(delta), rate, steps, enough)


def check_rate(sampling_rate: float) -> float:
    if (rate := checks.positive("sampling_rate", sampling_rate)) > 1:
        raise ValueError(
            f"sampling_rate must be at most 1, not {sampling_rate}; "
            "it is the expected batch size divided by the number of rows"
        )
    return rate


def _check_steps(steps: int) -> int:
    if (steps := checks.integer("steps", steps, 1)) > _MOST_STEPS:
        raise ValueError(f"steps must be at most {_MOST_STEPS:.0e}")
    return steps


def _least_noise(epsilon: float, delta: float, rate: float, steps: int, enough: float) -> float:
    """The least multiplier that was tried and met the target. A solver's root may not meet it."""
    excesses = {enough: -1.0}

    def excess(sigma: float) -> float:
        if sigma not in excesses:
            excesses[sigma] = sampled_epsilon(sigma, rate, steps, delta) / epsilon - 1
        return excesses[sigma]

    # The central limit theorem's answer, which is near but on neither side for sure.
    ratio = min(max(1 / (enough * rate), 1e-150), 1e150)
    low = high = min(1 / math.sqrt(math.log1p(ratio**2)), enough)
    while excess(high) > 0:
        low, high = high, min(1.5 * high, enough)
    while excess(low) <= 0 and low > _LEAST_NOISE:
        low, high = max(low / 1.5, _LEAST_NOISE), low
    if excess(low) > 0:
        from scipy.optimize import brentq

        brentq(excess, low, high, rtol=_CALIBRATION, disp=False)
    return min(sigma for sigma, over in excesses.items() if over <= 0)


def _renyi_epsilon(sigma: float, rate: float, steps: int, delta: float) -> float:
    """The best ε over the orders α, from the α-th moment of a step's likelihood ratio.

    That is the mean of exp(k(k − 1)/2σ²) for k ~ Binomial(α, q). Its excess over 1 is summed
    here, since at tiny rates the moment itself rounds to 1, which would give ε = 0.
    """
    from scipy.special import betaln

    best = math.inf
    for order in _ORDERS:
        k = np.arange(2, order + 1)
        log_ways = -math.log(order + 1) - betaln(k + 1, order - k + 1)
        log_chances = log_ways + k * math.log(rate) + (order - k) * math.log1p(-rate)
        with np.errstate(over="ignore"):
            exponents = np.maximum(k * (k - 1) / 2 / sigma / sigma, sys.float_info.min)
        log_excess = np.logaddexp.reduce(log_chances + exponents + np.log(-np.expm1(-exponents)))
        divergence = steps * float(np.logaddexp(0, log_excess)) / (order - 1)
        if divergence > best + 2:  # it grows with the order, and the other terms are over −2
            break
        spent = (divergence - math.log(delta) / (order - 1)) * (1 + 1e-9)  # for rounding
        best = min(best, spent + math.log1p(-1 / order) - math.log(order) / (order - 1))
    return max(best, 0.0)
