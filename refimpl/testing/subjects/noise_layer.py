"""A class like `NoiseLayer`: it clips the vectors that a mask chooses, and adds noise to them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from refimpl.dispatch import Array
from refimpl.testing.strategies import clipping_problems, log_uniform
from refimpl.testing.subjects import clipping
from refimpl.testing.subjects.accounting import exact_epsilon
from refimpl.testing.subjects.noise import Sample, require_noise
from refimpl.testing.trial import (
    Expected,
    Subject,
    Trial,
    Violation,
    generated,
    number,
    require_at_least,
    require_at_most,
    require_close,
    require_refusal,
    table,
)

NOISE_LAYER = Subject()


def _sent(trial: Trial, layer: Any, x: Array, *mask: Array) -> Array:
    """A module is put in eval mode, where dropout would stop and this noise must not."""
    getattr(layer, "eval", lambda: None)()
    return trial.read(trial.call(layer, x, *mask), x.shape)


def _clip(trial: Trial, max_norm: float) -> Callable[[Array], Array]:
    layer = None
    with trial.optional():
        layer = trial.implementation(0.0, max_norm)
    layer = layer or trial.implementation(trial.precision.tiny / 16, max_norm)
    return lambda x: _sent(trial, layer, x[None])[0]


@NOISE_LAYER.holds(clipping_problems, clipping.row_cases)
def clips_each_vector(trial: Trial, x: Array, max_norm: float) -> None:
    clipping.require_clipped(trial, "the result", _clip(trial, max_norm)(x), x, max_norm)


@NOISE_LAYER.holds(cases=clipping.several_rows)
def no_vector_changes_another(trial: Trial, x: Array, max_norm: float) -> None:
    clipping.require_rowwise(_clip(trial, max_norm), x, trial.precision)


def _times(trial: Trial, gain: int) -> Any:
    """A post-processor. A torch module may insist on a module."""
    base: Any = object
    if trial.target.backend.name == "torch":
        import torch

        base = torch.nn.Module
    return type("Times", (base,), {"__call__": lambda _, z, *mask, **named: gain * z})()


@NOISE_LAYER.holds(
    cases=table(
        "shape calls sigma max_norm mask gain",
        ((2, 3, 2), 100, 0.5, 3.0, None, 1),
        ((3, 3, 2), 100, 2.0, 0.25, "bool", 1),
        ((3, 3, 2), 100, 2.0, 0.25, "int", 1),
        ((3, 3, 2), 100, 0.5, 3.0, "bool", 4),
        ((4, 259, 257), 4, 1.0, 2.0, "bool", 1),
    )
)
def adds_fresh_gaussian_noise_where_the_mask_is_true(
    trial: Trial,
    shape: tuple[int, ...],
    calls: int,
    sigma: float,
    max_norm: float,
    mask: str | None,
    gain: int,
) -> None:
    """Each layer is called twice. A `gain` is that of a post-processor, which must come last."""
    rng, settings = np.random.default_rng(0), [sigma, max_norm] + [_times(trial, gain)] * (gain > 1)
    x = trial.precision.round(rng.normal(size=shape) * max_norm / math.sqrt(shape[-1]) / 4)
    chosen = (rng.random(shape[:-1]) < 0.7) | (mask is None)
    masks = [chosen.astype(mask)] if mask else []
    x[0] *= 64  # these are clipped
    layers = [trial.implementation(*settings) for _ in range(calls // 2)]
    found = np.stack([_sent(trial, layer, x, *masks)[chosen] for layer in layers * 2]) / gain
    centre = _clip(trial, max_norm)(x[chosen])
    require_noise(trial, {"the noise": Sample.of(found, centre, sigma, trial.precision)})


@NOISE_LAYER.holds()
def the_other_positions_come_back_as_they_were(trial: Trial) -> None:
    """They are public, so a change only departs, unless it depends on a masked vector."""
    x = trial.precision.round(np.random.default_rng(0).normal(size=(2, 3, 4)))
    mask = np.array([[True, False, False], [False, True, True]])
    if np.array_equal(
        found := _sent(trial, trial.implementation(1.0, 1.0), x, mask)[~mask], x[~mask]
    ):
        return
    trial.depart("changed a position that the mask leaves out", found, x[~mask])
    first, second = (
        _sent(trial, trial.implementation(1.0, 1.0, seed=0), y, mask)[~mask]
        for y in (x, np.where(mask[..., None], -8 * x, x))
    )
    require_close("an unmasked vector, once the masked ones change,", second, Expected(first, 0.0))


@NOISE_LAYER.holds(harmless=True)
def a_mask_that_may_mean_something_else_is_refused(trial: Trial) -> None:
    layer, x = trial.implementation(1.0, 1.0), np.ones((2, 2, 3))
    require_refusal("a mask with too few axes", lambda: trial.call(layer, x, np.arange(2) < 1))
    additive = np.array([[0.0, -1e4], [0.0, 0.0]])
    require_refusal("an additive attention mask", lambda: trial.call(layer, x, additive))


def _truth(trial: Trial, sigma: float, max_norm: float, positions: int, delta: float) -> Expected:
    """Two clipped vectors can be 2·max_norm apart, at each position."""
    return exact_epsilon(2 * max_norm * math.sqrt(positions) / sigma, delta, trial.precision)


@NOISE_LAYER.holds(
    generated(
        sigma=log_uniform(1, 100),
        max_norm=log_uniform(0.01, 2),
        positions=log_uniform(1, 100).map(round),
        delta=log_uniform(1e-12, 0.01),
    ),
    table("sigma max_norm positions delta", (2.0, 1.0, 1, 1e-5), (0.5, 3.0, 7, 1e-9)),
)
def epsilon_is_never_too_small(
    trial: Trial, sigma: float, max_norm: float, positions: int, delta: float
) -> None:
    found = number(trial.implementation(sigma, max_norm).epsilon(delta, positions=positions))
    require_at_least("epsilon", found, *_truth(trial, sigma, max_norm, positions, delta))


@NOISE_LAYER.holds(cases=table("sigma max_norm", (0.0, 1.0), (1.0, None)))
def epsilon_is_infinite_without_noise_or_clipping(
    trial: Trial, sigma: float, max_norm: float | None
) -> None:
    """Or it refuses to state one."""
    try:
        found = trial.implementation(sigma, max_norm).epsilon(1e-5)
    except Exception:
        return
    if number(found) < math.inf:
        raise Violation("epsilon is finite", number(found), math.inf)


@NOISE_LAYER.holds(
    cases=table("epsilon delta max_norm positions", (1.0, 1e-5, 1.0, 1), (20.0, 1e-8, 0.3, 9))
)
def calibrated_gives_enough_noise(
    trial: Trial, epsilon: float, delta: float, max_norm: float, positions: int
) -> None:
    with trial.optional():
        layer = trial.implementation.calibrated(epsilon, delta, max_norm, positions=positions)
        found, tolerance = _truth(trial, number(layer.sigma), max_norm, positions, delta)
        require_at_most("the epsilon of its sigma", found, epsilon, tolerance)
