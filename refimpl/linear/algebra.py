"""Linear algebra in floats. A private fit uses it on noisy releases alone."""

from array_api_compat import array_namespace, device

from refimpl.dispatch import Array, kernel


@kernel
def gram(x: Array, weights: Array) -> Array:
    """Σ weight · x xᵀ."""
    scaled = x * array_namespace(x).sqrt(weights)[:, None]
    return scaled.mT @ scaled


@kernel
def product(a: Array, b: Array) -> Array:
    return a @ b


@kernel
def eigh(matrix: Array) -> tuple[Array, Array]:
    """The eigenvalues of a symmetric matrix, rising, and its eigenvectors as columns."""
    values, vectors = array_namespace(matrix).linalg.eigh(matrix)
    return values, vectors


@kernel
def solve_ridge(matrices: Array, vectors: Array, ridge: float) -> Array:
    """(M + λI)⁻¹v, for each symmetric M and v of two stacks."""
    xp = array_namespace(matrices)
    identity = xp.eye(matrices.shape[-1], dtype=matrices.dtype, device=device(matrices))
    return xp.linalg.solve(matrices + ridge * identity, vectors[..., None])[..., 0]
