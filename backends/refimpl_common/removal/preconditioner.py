"""Approximate inverses of the Hessian, far smaller than the Hessian itself.

Each is sized so that building it costs a given `effort`, counted in iterations. So none costs the
cube of the width unless the iterations do too. They are computed from rows that may later be
forgotten: never save one.
"""

import bisect
import math
import operator
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np
from array_api_compat import array_namespace, device

from refimpl.algorithms.descent_to_delete import LabelledRows, Objective
from refimpl.dispatch import Array, compiled, constant
from refimpl.linear.algebra import dot, gram, safe_ridge, solve_psd
from refimpl_common.chunks import block_rows, spans
from refimpl_common.memory import room
from refimpl_common.removal.layout import iteration_cost, spread, spread_product

CRUDE = 1.25
"""For the first steps from zero, in which the curvature soon changes."""
ROUGH = 5
"""An effort that pays back within one solve."""
THOROUGH = 200
"""Pays back over a few dozen removals."""
UTMOST = 1000
"""For rows so badly scaled that hundreds of iterations have not been enough."""

_FEW_DIRECTIONS, _MOST_DIRECTIONS = 1024, 4096
_NEGLIGIBLE = 2.5e8  # float32 operations
_FEW_ROWS, _SAMPLE_ENTRIES = 2048, 2**23
_CLASSES_A_ROW, _FEW_CLASS_ROWS = 6, 192
_MILD = 1e4  # times λ: up to this curvature, float32 can invert
_SMALL_MATRIX = 160
_EVEN_SHARE = 0.2  # of a sample, so that one very long row cannot take it all

Inverse = Callable[[Array], Array]
"""Multiplies a gradient by about the inverse of the Hessian."""
Matrices = Callable[[], Iterable[Array]]
"""Yields a matrix for each part of the rows, anew at each call."""


class _Diagonal(NamedTuple):
    """A matrix that is diagonal in a basis, and a multiple of the identity outside it."""

    basis: Array
    """(width, size): orthonormal columns."""
    within: Array
    beyond: Array

    def times(self, gradient: Array) -> Array:
        inside = (gradient @ self.basis) * (self.within - self.beyond)
        return inside @ self.basis.mT + self.beyond * gradient


def gram_inverse(rows: Matrices, objective: Objective, classes: int, effort: float) -> Inverse:
    """For the Hessian mean x xᵀ + λI, from its leading eigenvectors."""
    count, l2_reg, width = objective.count, objective.l2_reg, objective.parts[0].x.shape[1]
    budget = max(effort, ROUGH) * max(iteration_cost(count, width, classes), _NEGLIGIBLE)
    values, basis = _leading_eigenvectors(rows, _basis_size(count, width, budget))
    xp = array_namespace(basis)
    values = xp.maximum(values, 16 * xp.finfo(basis.dtype).eps * values[0]) / count
    if basis.shape[1] == width:
        return _Diagonal(basis, 1 / (values + l2_reg), 0.0).times
    rest = _mean_beyond(sum(dot(x, x) for x in rows()) / count, values, width)
    return _Diagonal(basis, 1 / (values + l2_reg), 1 / (rest + l2_reg)).times


def softmax_inverse(
    objective: Objective, probabilities: Iterable[Array], classes: int, effort: float
) -> Inverse:
    """For a linear head under logistic loss, in the dtype of its rows.

    Class k's own block of the Hessian is Bₖ = mean c·pₖ(1 − pₖ)·x xᵀ. Most of it lies in a few
    directions, and so does the coupling between classes that are confused. On the first of those
    directions the whole Hessian is inverted exactly, and on the others each Bₖ alone. What is left
    of Bₖ is taken as diagonal in one shared eigenbasis. For wide rows that basis holds the leading
    eigenvectors alone, and outside it each class has one mean curvature.

    A row's probability sits on a few classes, so each class reads only some of a sample of rows.
    """
    parts, count, l2_reg = objective.parts, objective.count, objective.l2_reg
    xp, width = array_namespace(parts[0].x), parts[0].x.shape[1]
    held = sum(part.x.shape[0] for part in parts)  # unlike `count`, the same after a removal
    sampled, each, rank, coupled, size = _softmax_sizes(held, width, classes, effort)

    def sample_of(part: LabelledRows, p: Array) -> tuple[Array, Array]:
        return _sample(objective.stretched(part), p, math.ceil(sampled / held * p.shape[1]))

    rows, ps = zip(*spread(sample_of, parts, probabilities), strict=True)
    curvatures = [p * (1 - p) / count for p in ps]
    roots = [xp.sqrt(xp.sum(c, axis=0))[:, None] for c in curvatures]
    basis = _leading_eigenvectors(lambda: map(operator.mul, rows, roots), size)[1]
    diagonal: Array = sum(spread(lambda x, c: c @ (x @ basis) ** 2, rows, curvatures))
    x, p, beyond = xp.concat(rows), xp.concat(ps, axis=1), xp.zeros_like(diagonal[:, :1])
    squares = xp.vecdot(x, x) + 1e-20  # since a row of padding is zero
    if size < width:
        traces = xp.concat(curvatures, axis=1) @ squares[:, None]
        beyond = 1 / (_mean_beyond(traces, diagonal, width) + l2_reg)

    each = min(each, x.shape[0])
    entries = max(each * max(width, classes * coupled), 16 * x.shape[0])
    groups = spans(classes, block_rows(entries, x, scale=min(1, room() / 2**27)))
    thinned = zip(*spread(lambda some: _thinned(p, squares, some, each), groups), strict=True)
    chosen, q, places = map(xp.concat, thinned)
    places = _in_c_order(places.mT)
    # With each row's sum of q in place of 1, the thinned Hessian is still positive semidefinite.
    totals: Array = xp.sum(_taken(_padded(q[..., None])[:, 0], places), axis=1)

    def own_block(some: slice) -> tuple[Array, ...]:
        own, at = q[some, :], chosen[some, :]
        weights = own * (_taken(totals, at) - own) / count
        return _own_block(_taken(x, at), weights, own, basis, l2_reg, rank=rank, coupled=coupled)

    blocks = zip(*spread(own_block, groups), strict=True)
    directions, values, leakage, explained, coordinates = map(xp.concat, blocks)
    table = xp.reshape(_taken(_padded(coordinates), places), (x.shape[0], -1))

    def hessian_rows(some: slice) -> Array:
        """Between classes j ≠ k, it is −mean qⱼqₖ(Uⱼx)(Uₖx)ᵀ."""
        products = coordinates[some, ...].mT @ _taken(table, chosen[some, :])
        numbers = xp.reshape(every, (classes, coupled, 1))[some, ...]
        diagonal = xp.where(every == numbers, values[some, :coupled, None], 0)
        return xp.where(every // coupled == numbers // coupled, diagonal, products / -count)

    every = xp.arange(classes * coupled, device=device(x))  # row and column of the Hessian
    hessian = xp.reshape(xp.concat([*spread(hessian_rows, groups)]), (classes * coupled, -1))
    inverse = _inverse(hessian, l2_reg)
    left = xp.maximum(diagonal - explained, 16 * xp.finfo(x.dtype).eps * diagonal)
    factors = (
        directions,
        inverse,
        1 / (values[:, coupled:] + l2_reg),
        leakage,
        _Diagonal(basis, 1 / (left + l2_reg), beyond),
    )
    return lambda gradient: _eliminate(gradient, *factors, l2_reg)


@compiled
def _eliminate(
    gradient: Array,
    directions: Array,
    coupled: Array,
    uncoupled: Array,
    leakage: Array,
    rest: _Diagonal,
    l2_reg: float,
) -> Array:
    """Apply a `softmax_inverse`, by block elimination.

    `directions`, of shape (classes, rank, width), holds each class's orthonormal rows Uₖ. `coupled`
    inverts the Hessian on the first of them, and `uncoupled` the curvature along each later one.
    `leakage` is (UₖHₖUₖᵀ)⁻¹UₖHₖ, with Hₖ = Bₖ + λI.
    """
    xp = array_namespace(gradient)
    # Moving all classes alike changes no probability, so the curvature that way is exactly λ.
    common = xp.mean(gradient, axis=0)
    gradient = gradient - common
    leading = gradient[:, None, :] @ directions.mT
    first = directions.shape[1] - uncoupled.shape[1]

    def outside() -> tuple[Array, Array]:
        step = rest.times(gradient - (leading @ leakage)[:, 0, :])
        return step, step[:, None, :] @ leakage.mT

    def inside() -> Array:
        return xp.reshape(coupled @ xp.reshape(leading[:, 0, :first], (-1,)), (-1, 1, first))

    # Each waits for memory, so they gain from running side by side.
    (step, leaked), solved = spread(operator.call, (outside, inside))
    if uncoupled.shape[1]:
        solved = xp.concat([solved, leading[..., first:] * uncoupled[:, None, :]], axis=2)
    step = step + ((solved - leaked) @ directions)[:, 0, :]
    return step - xp.mean(step, axis=0) + common / l2_reg


def _thinned(p: Array, squares: Array, some: slice, count: int) -> tuple[Array, Array, Array]:
    """For each of some classes, `count` rows, and probabilities q for them that are p on average.

    A probability that is small, times its row's `squares`, is either raised or dropped. Last comes
    each row's place among all the classes × `count` that are chosen, or else the place past those.
    """
    xp, (classes, rows), p = array_namespace(p), p.shape, p[some, :]
    # Priority sampling (Duffield, Lund and Thorup). A fixed stream lets a seed repeat a model.
    uniform = 1 - np.random.default_rng(some.start).random(p.shape, np.float32)
    priority = p * squares / constant(uniform, p)
    order = xp.argsort(-priority, axis=1, stable=False)
    q = xp.take_along_axis(p, order[:, :count], axis=1)
    if count < rows:
        threshold = xp.take_along_axis(priority, order[:, count : count + 1], axis=1)
        q = xp.maximum(q, threshold / _taken(squares, order[:, :count]))
    ranks = xp.argsort(order, axis=1, stable=False)
    starts = constant(count * np.arange(some.start, some.stop)[:, None], ranks)
    return order[:, :count], q, xp.where(ranks < count, starts + ranks, classes * count)


@compiled
def _own_block(
    x: Array, weights: Array, q: Array, basis: Array, l2_reg: float, *, rank: int, coupled: int
) -> tuple[Array, ...]:
    """For some classes, each with its own rows: its steepest directions, by subspace iteration.

    With them come their curvatures, their leakage, their part of Bₖ's diagonal in the basis, and
    the rows' coordinates along the `coupled` ones, times q.
    """
    xp, directions = array_namespace(x), basis[:, :rank]
    if rank < x.shape[2]:
        directions = xp.linalg.qr(x.mT @ (weights[..., None] * (x @ directions)))[0]
    along = x @ directions
    products = (weights[..., None] * along).mT @ x
    values, turn = xp.linalg.eigh(products @ directions)
    values, turn = xp.flip(values, axis=1), xp.flip(turn, axis=2) + 0  # reversed arrays are slow
    values = xp.maximum(values, 16 * xp.finfo(x.dtype).eps * values[:, :1])
    directions, products = turn.mT @ directions.mT, turn.mT @ products
    leakage = (products + l2_reg * directions) / (values[..., None] + l2_reg)
    explained = xp.sum((products @ basis) ** 2 / (values[..., None] + l2_reg), axis=1)
    return directions, values, leakage, explained, q[..., None] * (along @ turn[..., :coupled])


def _taken(array: Array, indices: Array) -> Array:
    """`array[indices]`."""
    xp = array_namespace(array)
    found = xp.take(array, xp.reshape(indices, (-1,)), axis=0)
    return xp.reshape(found, (*indices.shape, *array.shape[1:]))


def _padded(by_class: Array) -> Array:
    """The classes' rows in one table, and then a row of zeros."""
    xp = array_namespace(by_class)
    table = xp.reshape(by_class, (-1, by_class.shape[2]))
    return xp.concat([table, xp.zeros_like(table[:1, :])])


def _inverse(matrix: Array, l2_reg: float) -> Array:
    """Of M + λI, raised so that the rounding in M cannot make it indefinite."""
    xp, dtype = array_namespace(matrix), matrix.dtype
    ridges = safe_ridge(matrix, l2_reg, roundings=16)[0, :]
    if float(xp.max(xp.linalg.diagonal(matrix))) > _MILD * l2_reg:
        matrix, ridges = xp.astype(matrix, xp.float64), xp.astype(ridges, xp.float64)
    # Halving loses more to rounding, which only a float32 result can afford.
    whole = matrix.shape[0] if dtype == xp.float64 else _SMALL_MATRIX
    return _in_c_order(xp.astype(_by_halves(matrix, ridges, whole=whole), dtype, copy=False))


@compiled
def _by_halves(matrix: Array, ridges: Array, *, whole: int) -> Array:
    """The inverse. Above the size `whole` it is by the Schur complement, in far less time."""
    xp, size = array_namespace(matrix), matrix.shape[0]
    if size <= whole:
        identity = xp.eye(size, dtype=matrix.dtype, device=device(matrix))
        return solve_psd((matrix + matrix.mT) / 2, identity, ridges).mT
    top, bottom = slice(0, size // 2), slice(size // 2, size)
    first, corner = _by_halves(matrix[top, top], ridges[top], whole=whole), matrix[top, bottom]
    solved = spread_product(first, corner)
    left = matrix[bottom, bottom] - spread_product(corner.mT, solved)
    second = _by_halves(left, ridges[bottom], whole=whole)
    mixed = -spread_product(solved, second)
    rows = [first - spread_product(mixed, solved.mT), mixed], [mixed.mT, second]
    return xp.concat([xp.concat(row, axis=1) for row in rows])


def _in_c_order(array: Array) -> Array:
    xp = array_namespace(array)
    return xp.reshape(xp.reshape(array, (-1,)), array.shape)


def _leading_eigenvectors(rows: Matrices, size: int) -> tuple[Array, Array]:
    """`size` eigenvalues of Σ x xᵀ, falling, and their orthonormal columns.

    With fewer than the width they are estimates, from one step of subspace iteration.
    """
    like = next(iter(rows()))
    xp, width = array_namespace(like), like.shape[1]
    if size == width:
        values, vectors = xp.linalg.eigh(sum(spread(gram, rows())))
    else:  # the start is no secret, and a fixed one lets a seed repeat a model
        start = constant(np.random.default_rng(0).standard_normal((width, size), np.float32), like)
        span = xp.linalg.qr(sum(spread(lambda x: x.mT @ (x @ start), rows())))[0]
        values, vectors = xp.linalg.eigh(sum(spread(lambda x: gram(x @ span), rows())))
        vectors = span @ vectors
    return xp.flip(values), xp.flip(vectors, axis=1) + 0  # a copy: reversed arrays are slow


def _mean_beyond(trace: Array, diagonal: Array, width: int) -> Array:
    """The mean eigenvalue outside a basis, from the `diagonal` in it, whose last axis is summed."""
    xp = array_namespace(diagonal)
    left = trace - xp.sum(diagonal, axis=-1, keepdims=True)
    rounding = 16 * xp.finfo(diagonal.dtype).eps * trace
    return xp.maximum(left / (width - diagonal.shape[-1]), rounding)


def _sample(x: Array, p: Array, count: int) -> tuple[Array, Array]:
    """`count` rows, stretched to keep the Hessian's sum, and their columns of probabilities.

    A row that is classified with confidence adds little curvature, so it is seldom drawn.
    """
    xp, rows = array_namespace(x), x.shape[0]
    if count >= rows:
        return x, p
    traces = xp.sum(p * (1 - p), axis=0) * xp.vecdot(x, x)
    total = xp.sum(traces) + xp.finfo(x.dtype).smallest_normal
    shares = (1 - _EVEN_SHARE) * traces / total + _EVEN_SHARE / rows
    ends = xp.cumulative_sum(xp.astype(shares, xp.float64))
    marks = (xp.arange(count, dtype=xp.float64, device=device(x)) + 0.5) / count
    drawn = xp.searchsorted(ends, marks * ends[-1])
    stretch = xp.sqrt(xp.sum(shares) / (count * xp.take(shares, drawn)))
    return xp.take(x, drawn, axis=0) * stretch[:, None], xp.take(p, drawn, axis=1)


def _softmax_sizes(rows: int, width: int, classes: int, effort: float) -> tuple[int, ...]:
    """The sample's rows, each class's rows and directions, the coupled ones, and the basis.

    Costs are float32 operations; a factorisation counts as many as take as long.
    """
    iteration = max(iteration_cost(rows, width, classes), _NEGLIGIBLE)
    memory = room()
    least = max(_FEW_ROWS, min(rows // 8, _SAMPLE_ENTRIES // max(width, classes)))
    share = min(_CLASSES_A_ROW / classes, 1)

    def rank(coupled: int) -> int:
        return coupled if effort <= ROUGH else min(2 * coupled, width)

    def held(coupled: int) -> int:
        """The most rows of a sample, which has several numbers for each row and direction."""
        size = 32 * width + classes * (200 + 64 * coupled)
        return min(rows, max(_FEW_CLASS_ROWS, int(memory / size)))

    def sample(coupled: int) -> int:
        enough = max(least, (4 if effort <= ROUGH else 16) * classes * coupled)
        return min(enough if 2 * enough < rows else rows, held(coupled))

    def enough(coupled: int) -> int:
        return max(_FEW_CLASS_ROWS, int(share * sample(coupled)))

    def cost(coupled: int, each: int) -> float:
        size, own = classes * coupled, rank(coupled)
        directions = classes * own * width * (8 * each + 64 * own)
        return directions + each * size * (2 * size + 40 * classes) + 4 * size**3

    most = min(max(math.sqrt(200 * classes * width), _FEW_DIRECTIONS), _most_directions(width))
    # Applying it should take less time than the products do.
    light = iteration / (576 * width) if effort <= THOROUGH else math.inf
    budget, most = effort * iteration, min(width, int(min(most, light) // classes))
    coupled = _largest(most, lambda coupled: cost(coupled, enough(coupled)), budget)
    each = max(enough(coupled), _largest(held(coupled), partial(cost, coupled), budget / 4))
    sampled = min(max(sample(coupled), int(each / share) if effort > ROUGH else 0), held(coupled))
    basis = _basis_size(sampled, width, max(effort, ROUGH) * iteration)
    basis = basis if basis == width else int(min(basis, max(light, 1)))
    return sampled, each, min(rank(coupled), basis), min(coupled, basis), basis


def _basis_size(rows: int, width: int, budget: float) -> int:
    most = _most_directions(width)
    is_cheap = width**2 * (3 * rows + 21 * width) <= budget
    if is_cheap and width <= min(max(rows, _FEW_DIRECTIONS), most):
        return width
    return _largest(
        min(rows, width - 1, most),
        lambda size: size * (8 * rows * width + 30 * width * size + 21 * size**2),
        budget,
    )


def _most_directions(width: int) -> int:
    """Each takes some 80 bytes for every column or direction. They get a fifth of the memory."""
    entries = room() / 400
    return int(min(_MOST_DIRECTIONS, math.sqrt(entries), entries / width))


def _largest(most: int, cost: Callable[[int], float], budget: float) -> int:
    """At least 1."""
    return max(1, bisect.bisect_right(range(1, most + 1), budget, key=cost))
