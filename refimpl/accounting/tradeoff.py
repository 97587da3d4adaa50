"""What a guarantee leaves to the best test of whether one person's data was used.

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
from typing import NamedTuple

from scipy.special import ndtr, ndtri

FALSE_ALARMS = 0.05
"""The α at which detection rates are given."""
_ROUND_UP = 1 + 1e-12


class BestTest(NamedTuple):
    detection_rate: float
    accuracy: float


def under_gaussian(mu: float) -> BestTest:
    return _rounded_up(ndtr(ndtri(FALSE_ALARMS) + mu), ndtr(mu / 2))


def under_epsilon(epsilon: float, delta: float) -> BestTest:
    odds = math.exp(-epsilon)  # e^ε could overflow
    by_yes = FALSE_ALARMS / odds + delta if odds else 1.0
    by_no = 1 - odds * (1 - delta - FALSE_ALARMS)
    return _rounded_up(min(by_yes, by_no), (1 + delta * odds) / (1 + odds))


def _rounded_up(*chances: float) -> BestTest:
    return BestTest(*(min(1.0, float(chance) * _ROUND_UP) for chance in chances))
