"""The arithmetic in floats that the algorithms share: linear algebra, the softmax and the sigmoid.

A private fit uses the linear algebra on noisy releases alone.
"""

import math

from array_api_compat import array_namespace, device

from refimpl.dispatch import Array, compiled, kernel

_NARROW = 256  # products of fewer columns than half of this do not run at full speed


@kernel
def solve_psd(matrices: Array, rows: Array, ridge: float | Array) -> Array:
    """rows · (M + λI)⁻¹, for one symmetric M of shape (d, d) or for a stack of shape (k, d, d).

    `rows` has the shape (m, d) or (k, m, d). Noise or rounding may have left M + λI indefinite.
    `ridge` is λ, or an array from `safe_ridge`. On a CPU, a stack's result has the same bits on any
    number of threads, so a private fit always passes a stack.
    """
    return array_namespace(matrices).linalg.solve(with_ridge(matrices, ridge), rows.mT).mT


def with_ridge(matrices: Array, ridge: float | Array) -> Array:
    xp = array_namespace(matrices)
    identity = xp.eye(matrices.shape[-1], dtype=matrices.dtype, device=device(matrices))
    return matrices + ridge * identity


def safe_ridge(matrices: Array, ridge: float, roundings: float = 4) -> Array:
    """λ for each entry of the diagonal, raised so that it is not lost in that entry's rounding."""
    xp = array_namespace(matrices)
    error = roundings * float(xp.finfo(matrices.dtype).eps)
    return ridge + error * xp.abs(xp.linalg.diagonal(matrices))[..., None, :]


@kernel
def eigh(matrix: Array) -> tuple[Array, Array]:
    """The eigenvalues of a symmetric matrix, rising, and its eigenvectors as columns."""
    values, vectors = array_namespace(matrix).linalg.eigh(matrix)
    return values, vectors


@kernel
def product(a: Array, b: Array) -> Array:
    """On a CPU it has the same bits on any number of threads, as `eigh` has."""
    return a @ b


@compiled
def gram(x: Array) -> Array:
    """xᵀx. It is symmetric, so of a wide one only the panels on and above the diagonal are made."""
    xp, width = array_namespace(x), x.shape[1]
    if width <= _NARROW:
        return x.mT @ x
    count = 2 if width <= 4 * _NARROW else 4
    panels = [x[:, width * i // count : width * (i + 1) // count] for i in range(count)]
    upper = {(i, j): panels[i].mT @ panels[j] for i in range(count) for j in range(i, count)}
    grid = [[upper[i, j] if i <= j else upper[j, i].mT for j in range(count)] for i in range(count)]
    return xp.concat([xp.concat(row, axis=1) for row in grid])


def dot(a: Array, b: Array) -> float:
    """Over all entries."""
    xp = array_namespace(a)
    return float(xp.reshape(a, (-1,)) @ xp.reshape(b, (-1,)))


def norm(a: Array) -> float:
    return math.sqrt(dot(a, a))


def softmax(logits: Array, axis: int = -1, lowest: float | None = None) -> Array:
    """With `lowest`, which is negative, no logit counts as further than that below the largest."""
    xp = array_namespace(logits)
    shifted = logits - xp.max(logits, axis=axis, keepdims=True)
    unnormalised = xp.exp(shifted if lowest is None else xp.maximum(shifted, lowest))
    return unnormalised / xp.sum(unnormalised, axis=axis, keepdims=True)


def log_softmax(logits: Array) -> Array:
    xp = array_namespace(logits)
    shifted = logits - xp.max(logits, axis=-1, keepdims=True)
    return shifted - xp.log(xp.sum(xp.exp(shifted), axis=-1, keepdims=True))


def sigmoid(logits: Array) -> Array:
    xp = array_namespace(logits)
    small = xp.exp(-xp.abs(logits))
    return xp.where(logits >= 0, xp.ones_like(small), small) / (1 + small)


def log_sigmoid(logits: Array) -> Array:
    xp = array_namespace(logits)
    return -xp.logaddexp(xp.zeros_like(logits), -logits)


def one_hot(labels: Array, count: int, like: Array, axis: int = -1) -> Array:
    """In the dtype of `like`, with the `count` classes along `axis`."""
    xp = array_namespace(labels)
    classes = xp.arange(count, dtype=labels.dtype, device=device(labels))
    matches = classes[:, None] == labels if axis == 0 else labels[:, None] == classes
    return xp.astype(matches, like.dtype)
