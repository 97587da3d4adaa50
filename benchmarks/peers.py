"""The peers, set up as their users would."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import sklearn.linear_model
import sklearn.tree._tree
import torch
from opacus.grad_sample import GradSampleModule, GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping

from benchmarks.datasets import DELTA, Dataset
from refimpl.accounting import calibrate_mu

warnings.filterwarnings("ignore", "Full backward hook")
Predictor = Callable[[np.ndarray], np.ndarray]


def opacus(
    data: Dataset,
    epsilon: float,
    seed: int = 0,
    steps: int = 20,
    max_norm: float = 1.0,
    rate: float = 10.0,
    bias: bool = True,
    ghost: bool = True,
) -> Predictor:
    """Full-batch SGD with momentum. It gets the exact noise scale, for free, and no loader."""
    torch.manual_seed(seed)
    x, y = torch.asarray(data.x), torch.asarray(data.y, dtype=torch.int64)
    head = torch.nn.Linear(x.shape[1], data.classes, bias)
    sgd = torch.optim.SGD(head.parameters(), lr=rate / max_norm, momentum=0.9)
    privacy = {
        "noise_multiplier": math.sqrt(steps) / calibrate_mu(epsilon, DELTA),
        "max_grad_norm": max_norm,
        "expected_batch_size": len(x),
    }
    loss = torch.nn.CrossEntropyLoss()
    if ghost:
        module = GradSampleModuleFastGradientClipping(head, max_grad_norm=max_norm)
        optimizer = DPOptimizerFastGradientClipping(sgd, **privacy)
        loss = DPLossFastGradientClipping(module, optimizer, loss)
    else:
        module, optimizer = GradSampleModule(head), DPOptimizer(sgd, **privacy)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(module(x), y).backward()
        optimizer.step()
    weight, offset = head.weight.detach().numpy(), head.bias.detach().numpy() if bias else 0
    return lambda rows: np.argmax(rows @ weight.T + offset, axis=1)


def diffprivlib(data: Dataset, epsilon: float, seed: int) -> Predictor:
    """Objective perturbation, one class against the rest. Its guarantee is stronger: δ = 0."""
    model = diffprivlib_logistic()(epsilon=epsilon, data_norm=1.0001, random_state=seed)
    with warnings.catch_warnings(action="ignore"):
        model.fit(data.x, data.y)
    return lambda rows: np.argmax(rows @ model.coef_.T + model.intercept_, axis=1)


@functools.cache
def diffprivlib_logistic() -> Any:
    """diffprivlib 0.6.6 uses two names and an argument that scikit-learn has dropped."""
    vars(sklearn.tree._tree).setdefault("DOUBLE", np.float64)
    vars(sklearn.tree._tree).setdefault("DTYPE", np.float32)
    base = sklearn.linear_model.LogisticRegression
    initialise = base.__init__

    @functools.wraps(initialise)
    def without_multi_class(self: Any, *, multi_class: Any = None, **settings: Any) -> None:
        initialise(self, **settings)

    base.__init__ = without_multi_class
    from diffprivlib.models import LogisticRegression

    return LogisticRegression


def _newton_one_class(
    w: jax.Array, target: jax.Array, key: jax.Array, x: jax.Array, s: float, ridge: float
) -> jax.Array:
    """`jax.hessian`, noise of `s` times each sensitivity, `eigh`, then conjugate gradients."""

    def loss(w: jax.Array) -> jax.Array:
        logits = x @ w
        return jnp.sum(jax.nn.softplus(logits) - target * logits)

    hessian_key, gradient_key = jax.random.split(key)
    hessian = jax.hessian(loss)(w) + s / 4 * jax.random.normal(hessian_key, w.shape * 2)
    gradient = jax.grad(loss)(w) + s * jax.random.normal(gradient_key, w.shape)
    values, vectors = jnp.linalg.eigh(hessian)
    shifted = (vectors * (jnp.maximum(values, 0) + ridge)) @ vectors.T
    return w - jax.scipy.sparse.linalg.cg(shifted, gradient)[0]


_newton_jitted = jax.jit(_newton_one_class)
_newton_vectorised = jax.jit(jax.vmap(_newton_one_class, (0, 0, 0, None, None, None)))


def plain_newton_step(
    data: Dataset, w: jax.Array, epsilon: float, seed: int = 0, vectorised: bool = False
) -> jax.Array:
    """One step that spends the whole budget: a jitted call a class, or one `vmap` over all."""
    x, targets = jnp.asarray(data.x), jax.nn.one_hot(data.y, data.classes).T
    keys = jax.random.split(jax.random.key(seed), data.classes)
    s = math.sqrt(2 * data.classes) / calibrate_mu(epsilon, DELTA)
    shared = x, s, s * math.sqrt(2 * x.shape[1])
    if vectorised:
        return _newton_vectorised(w, targets, keys, *shared)
    return jnp.stack([_newton_jitted(*own, *shared) for own in zip(w, targets, keys, strict=True)])


def plain_newton(data: Dataset, epsilon: float, seed: int) -> Predictor:
    w = np.asarray(
        plain_newton_step(data, jnp.zeros((data.classes, data.x.shape[1])), epsilon, seed)
    )
    return lambda rows: np.argmax(rows @ w.T, axis=1)
