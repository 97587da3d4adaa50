"""The private models in a ledger, and what they reveal together."""

import math
from dataclasses import dataclass

from refimpl.accounting import gaussian_epsilon


@dataclass(frozen=True)
class PrivateModel:
    """A private model that the ledger records. Its guarantee is for all the rows of one id."""

    number: int
    """Of the certificate that entered it."""
    time: str
    weights_sha256: str
    epsilon: float
    delta: float
    mu: float
    seeded: bool
    """If so, it hides nothing from someone who knows or guesses the seed."""
    classes_public: bool
    """If not, its class list was read from the labels, and ε does not cover that."""
    budgeted: bool


def epsilon_together(models: tuple[PrivateModel, ...], delta: float) -> float:
    """Gaussian releases compose to one, whose μ² is the sum of theirs."""
    if not models:
        return 0.0
    mu = math.hypot(*(model.mu for model in models))
    return gaussian_epsilon(math.nextafter(mu, math.inf) if len(models) > 1 else mu, delta)
