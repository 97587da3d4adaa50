"""The optimum of the removal subject's objective, in float64."""

from typing import Any

import numpy as np

from refimpl.dispatch import Array
from refimpl.testing.precision import Precision


def optimum(x: Array, y: Array, classes: int, l2_reg: float) -> Array:
    """Of mean ½‖wx − onehot(y)‖² + (λ/2)‖w‖², by the SVD, which forms no Hessian."""
    left, values, right = np.linalg.svd(x, full_matrices=False)
    return np.eye(classes)[y].T @ left * (values / (values**2 + len(x) * l2_reg)) @ right


def removal_problem(
    x: Array, y: Array, classes: int, forget_indices: Array, l2_reg: float, precision: Precision
) -> dict[str, Any]:
    x = precision.round(x)
    w = precision.round(optimum(x, y, classes, l2_reg))
    return {"w": w, "x": x, "y": y, "forget_indices": forget_indices, "l2_reg": l2_reg}
