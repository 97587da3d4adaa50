"""`PrivateRegressor`: one noisy Gram matrix, rounds of clipped errors, and a monotone link."""

import math
from typing import NamedTuple

import numpy as np
from array_api_compat import array_namespace

from refimpl.algorithms.private_descent import (
    COUNT_SHARE,
    Options,
    release_centre,
    release_spectrum,
    signal_of,
    whitens,
)
from refimpl.algorithms.rounding import Link, Units
from refimpl.algorithms.rows import InUnits, Rows, RowSums, refuse_huge_noise
from refimpl.dispatch import Array, to_host
from refimpl.mechanisms.releases import Accountant


class Regression(NamedTuple):
    """On the host, in float64. It predicts `np.interp(x @ coef + intercept, *link)`."""

    coef: Array
    intercept: Array
    link: Array


def fit(rows: Rows, accountant: Accountant, options: Options) -> Regression:
    raise NotImplementedError
