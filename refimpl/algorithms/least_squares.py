"""`method="least_squares"`: one-vs-rest ridge regression from statistics released once.

This is DP-LS of Mehta et al. (arXiv 2211.13403), `train_linear_regression.py` in `dp_transfer`:

    w_k = (A_k + αG + λI)⁻¹ b_k

| symbol | a noisy sum of           | in their code  | here             |
|--------|--------------------------|----------------|------------------|
| G      | x xᵀ over all rows       | `gramian`      | `g`              |
| A_k    | x xᵀ over class k's rows | `xtx`          | `a`              |
| b_k    | x over class k's rows    | `xty`          | `b`              |
| α, λ   |                          | `alpha`, `reg` | `ALPHA`, `ridge` |

A row lies in one class, so G, all the A_k and all the b_k each have the sensitivity 1.

As in `newton_sanitizer`, rows are centred and scaled rather than clipped, the sums are exact
integers, λ follows from the noise and takes the place of a projection, and most of the budget goes
to b, whose noise λ does not damp. The releases before and after are those of `private_descent`.
"""

import itertools
import math
from collections.abc import Iterable
from fractions import Fraction

import numpy as np
from array_api_compat import array_namespace

from refimpl.algorithms import private_descent
from refimpl.algorithms.newton_sanitizer import class_ranges, safe_ridge
from refimpl.algorithms.private_descent import Descent, Head, Options, Plan
from refimpl.algorithms.rounding import as_bytes, longest_entries, weighted_rows
from refimpl.algorithms.rows import Rows
from refimpl.dispatch import Array, compiled, constant
from refimpl.linear.algebra import solve_ridge
from refimpl.mechanisms.exact_sum import Rounded, gram_matrix, one_vs_rest, outer_products
from refimpl.mechanisms.releases import Accountant

GRAM_SHARE = 0.15
CLASS_GRAM_SHARE = 0.05
ALPHA = 2.0


def fit(rows: Rows, accountant: Accountant, options: Options) -> Head:
    return private_descent.fit(rows, accountant, options, solve)


def solve(rows: Rows, accountant: Accountant, plan: Plan) -> Descent:
    xp, total, square = array_namespace(rows.like), rows.rounded(plan.frame), (rows.width,) * 2
    classes = constant(np.arange(rows.classes), rows.like, xp.int32)
    sums = total(outer_products(members, (rows.classes, rows.width)), classes)
    b = accountant.release("class sums", sums, 1.0, plan.share - GRAM_SHARE - CLASS_GRAM_SHARE)
    grams = total(gram_matrix(weighted_rows, rows.width))
    g = accountant.release("Gram matrix", grams, 1.0, GRAM_SHARE)

    noises = accountant.scale(1.0, CLASS_GRAM_SHARE), ALPHA * accountant.scale(1.0, GRAM_SHARE)
    ridge = safe_ridge(math.hypot(*noises), rows.width, plan.people)
    order = accountant.pay("class Gram matrices", 1.0, CLASS_GRAM_SHARE)

    def weights_of(some: range) -> Array:
        a = total(one_vs_rest(in_each_class, square, some, rows.classes, Fraction(0)), len(some))
        own = b[some.start : some.stop, :]
        return accountant.publish(
            "class Gram matrices", [order(a)], lambda a: _solved(a, g, own, ridge)
        )

    return Descent(xp.concat([*map(weights_of, plan.options.track(class_ranges(rows)))]), total)


@compiled
def members(rows: Rounded, classes: Array) -> Array:
    """The r for which r qᵀ is the row at norm B, in its own class."""
    xp = array_namespace(classes)
    return xp.astype(classes[:, None] == rows.labels, xp.int8) * as_bytes(longest_entries(rows))


def in_each_class(rows: Rounded, count: int) -> Iterable[Array]:
    return itertools.repeat(weighted_rows(rows), count)


@compiled
def _solved(a: Array, g: Array, b: Array, ridge: float) -> Array:
    return solve_ridge(a + ALPHA * g, b, ridge)
