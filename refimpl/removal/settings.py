"""From a caller's settings to the terms of a certificate: its guarantee and its class weights."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from refimpl import checks
from refimpl.algorithms.descent_to_delete import LOSSES, ConvergenceError, noise_scale
from refimpl.dispatch import Array
from refimpl.inputs.labels import by_label, public_weights
from refimpl.removal.certificate import LIMITS, ClassWeight, Guarantee
from refimpl.removal.ledger import Ledger
from refimpl.removal.matrix import squared_lengths
from refimpl.removal.publication import MECHANISMS

_LARGEST_DEFAULT_RADIUS = {"logistic": 1e-3, "squared": 1e-5}
_ENCODING_SHARE = 15 / 16  # since a smaller radius makes up for what the weights lack
_MAX_WEIGHT = 1e6
_HOPELESS = 1e4  # times the tolerance; separable rows have been solved at 200


class RowsTooLong(ConvergenceError, ValueError):
    """Bad input, on which the solver is bound to fail."""


def default_radius(loss: str, l2_reg: float) -> float:
    """The work depends on λr, and a larger λ gives smaller weights, which bear less noise."""
    return min(max(1e-8 / l2_reg, 1e-6), _LARGEST_DEFAULT_RADIUS[loss])


def measured_guarantee(
    loss: Any, l2_reg: Any, epsilon: Any, delta: Any, radius: Any, covers: str
) -> Guarantee:
    if loss not in LOSSES:
        raise ValueError(f"loss must be one of {', '.join(LOSSES)}, not {loss!r}")
    epsilon, delta = checks.positive("epsilon", epsilon), checks.probability("delta", delta)
    l2_reg = checks.positive("l2_reg", l2_reg)
    radius = default_radius(loss, l2_reg) if radius is None else checks.positive("radius", radius)
    return Guarantee(
        mechanism="measured",
        loss=loss,
        epsilon=epsilon,
        delta=delta,
        l2_reg=l2_reg,
        radius=radius,
        sigma=checks.positive("the noise scale", noise_scale(radius, epsilon, delta)),
        scope=f"Covers {covers}. {LIMITS}",
    )


def linear_head_guarantee(*, mechanism: Any, perturbation: Any, **settings: Any) -> Guarantee:
    if mechanism not in tuple(MECHANISMS):
        raise ValueError(f"mechanism must be one of {', '.join(MECHANISMS)}, not {mechanism!r}")
    guarantee = measured_guarantee(**settings, covers="the weights of a linear head")
    perturbation = checks.positive("perturbation", perturbation)
    if mechanism == "guo":
        return replace(guarantee, mechanism="guo", radius=None, sigma=perturbation)
    return guarantee


def with_encoding(guarantee: Guarantee, keeps_radius: bool) -> Guarantee:
    """The same ε and δ, for the weights and a released encoding together. See `tabular`."""
    if guarantee.radius is None:
        raise ValueError(
            "Guo's mechanism has no share of epsilon for a table's encoding; declare every column "
            "with columns="
        )
    rest = math.sqrt(1 - _ENCODING_SHARE)
    radius = guarantee.radius * (1 if keeps_radius else rest)
    return replace(
        guarantee,
        radius=radius,
        sigma=noise_scale(radius, guarantee.epsilon, guarantee.delta) / rest,
        scope="Covers, for any one person, the weights of a linear head and its table's encoding, "
        f"which is a private release from the rows of the fit, and stays. {LIMITS}",
        encoding_share=_ENCODING_SHARE,
    )


def check_scale(guarantee: Guarantee, x: Array) -> None:
    """Refuse rows on which float64 cannot reach the guarantee's radius."""
    with np.errstate(over="ignore"):
        length = math.sqrt((squares := squared_lengths(x)).mean() + 1)
    # A gradient's rounding error grows with the rows, and the solver must get below λr.
    reach = _HOPELESS * guarantee.l2_reg * (guarantee.radius or guarantee.sigma) / math.ulp(1.0)
    if not length < min(max(reach, 1e8), 1e100):
        row = int(squares.argmax())
        raise RowsTooLong(
            f"the rows of X are too long to solve for: row {row} has an entry of "
            f"{abs(x[[row]]).max():.3g}; scale them to about unit norm, for example with "
            "sklearn.preprocessing.normalize"
        )


def check_class_weight(class_weight: Any) -> None:
    """What can be said without the class list."""
    if isinstance(class_weight, str) and class_weight == "balanced":
        raise ValueError(
            "class_weight='balanced' is computed from the rows, so it would keep a trace of those "
            "that are forgotten; give fixed weights from public knowledge, such as {'rare': 30} "
            "for a class that has about one row in 30"
        )
    if class_weight is None:
        return
    if not isinstance(class_weight, Mapping):
        raise TypeError(f"class_weight must be a dict from label to weight, not {class_weight!r}")
    for label, weight in class_weight.items():
        if checks.positive(f"the weight of class {label!r}", weight) > _MAX_WEIGHT:
            raise ValueError(
                f"the weight of class {label!r} is {weight:g}, over the limit of {_MAX_WEIGHT:g}; "
                "divide all the weights by one number"
            )


def weight_pairs(class_weight: Any, classes: Array, earlier: Ledger = ()) -> ClassWeight:
    """Without a class that has left since the `earlier` entries. Any other absent one is a slip."""
    if not class_weight:
        return ()
    left = {label for entry in earlier for label, _ in entry.class_weight} - {*classes.tolist()}
    named = {label: weight for label, weight in by_label(class_weight).items() if label not in left}
    weights = public_weights(named, classes).tolist()
    return tuple(pair for pair in zip(classes.tolist(), weights, strict=True) if pair[0] in named)


def fitted_weights(ledger: Ledger, classes: Array) -> ClassWeight:
    """The last fit's weights. One that named a class which has left would name it in an export."""
    fit = next((entry for entry in reversed(ledger) if entry.action == "fit"), ledger[0])
    return tuple(pair for pair in fit.class_weight if pair[0] in classes.tolist())


def weight_vector(pairs: ClassWeight, classes: Array) -> Array | None:
    """None if every weight is 1."""
    weights = public_weights(dict(pairs), classes)
    return None if np.all(weights == 1) else weights
