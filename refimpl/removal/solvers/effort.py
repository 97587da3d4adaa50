"""How large a preconditioner may be, if building it is to cost a given number of iterations.

An iteration costs rows × width × classes, so no size chosen here costs the cube of the width unless
the iterations do too. Costs are float32 operations; a factorisation counts as many as take as long.
"""

import bisect
import math
from collections.abc import Callable
from typing import NamedTuple

ROUGH = 5
"""Pays back within one solve."""
THOROUGH = 200
"""Pays back over a few dozen removals."""
UTMOST = 1000
"""For rows so badly scaled that hundreds of iterations have not been enough."""

_MOST_DIRECTIONS = 4096
_FEW_DIRECTIONS = 1024
_FEW_CLASSES = 24  # with fewer, a product waits for memory and is no quicker
_NEGLIGIBLE = 2.5e8
_FEW_ROWS = 2048
_SAMPLE_ENTRIES = 2**23


class Sizes(NamedTuple):
    sample: int
    """Rows in the sample."""
    rank: int
    """Directions for each class."""
    coupled: int
    """Of those, how many are coupled with the other classes'."""
    basis: int
    """Directions that all classes share."""


def iteration_cost(rows: int, width: int, classes: int) -> float:
    return 4.0 * rows * width * max(classes, _FEW_CLASSES)


def direct_cost(rows: int, width: int, classes: int) -> float:
    """Of an exact solve of squared loss, in iterations: the smaller Gram matrix, and its LU."""
    small, large = sorted((rows, width))
    return 2 * small**2 * (large + small) / iteration_cost(rows, width, classes)


def softmax_sizes(rows: int, width: int, classes: int, effort: float) -> Sizes:
    """A rough preconditioner reads only the sample, and any other reads every row."""
    iteration = max(iteration_cost(rows, width, classes), _NEGLIGIBLE)

    def rank(coupled: int) -> int:
        return coupled if effort <= ROUGH else min(2 * coupled, width)

    def sample(coupled: int) -> int:
        share = min(rows // 8, _SAMPLE_ENTRIES // max(width, classes))
        enough = max(_FEW_ROWS, 4 * classes * coupled, share)
        return enough if 2 * enough < rows else rows

    def read(coupled: int) -> int:
        return sample(coupled) if effort <= ROUGH else rows

    def cost(coupled: int) -> float:
        size, own = classes * coupled, rank(coupled)
        finding = 8 * class_sample(own) + 64 * own if own < width else 0
        directions = classes * own * width * (finding + 4 * read(coupled))
        return directions + size**2 * (read(coupled) + 8 * size)

    most = min(max(math.sqrt(200 * classes * width), _FEW_DIRECTIONS), _MOST_DIRECTIONS)
    # Applying it should take less time than the products do.
    light = iteration / (24 * _FEW_CLASSES * width) if effort <= THOROUGH else math.inf
    coupled = _largest(min(width, int(min(most, light) // classes)), cost, effort * iteration)
    basis = _basis_size(read(coupled), width, effort * iteration)
    basis = basis if basis == width else int(min(basis, max(light, 1)))
    return Sizes(sample(coupled), min(rank(coupled), basis), min(coupled, basis), basis)


def squared_basis(rows: int, width: int, classes: int, effort: float) -> int:
    return _basis_size(rows, width, effort * max(iteration_cost(rows, width, classes), _NEGLIGIBLE))


def class_sample(rank: int) -> int:
    """Rows enough to find a class's leading directions."""
    return max(128, 12 * rank)


def _basis_size(rows: int, width: int, budget: float) -> int:
    if width <= min(max(rows, _FEW_DIRECTIONS), _MOST_DIRECTIONS) and (
        width**2 * (3 * rows + 21 * width) <= budget
    ):
        return width
    return _largest(
        min(rows, width - 1, _MOST_DIRECTIONS),
        lambda size: size * (8 * rows * width + 30 * width * size + 21 * size**2),
        budget,
    )


def _largest(most: int, cost: Callable[[int], float], budget: float) -> int:
    """At least 1."""
    return max(1, bisect.bisect_right(range(1, most + 1), budget, key=cost))
