"""What the leakage audit reports for one noise scale. Recovery and utility are shares of 1."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TokenFinding:
    sigma: float
    token_epsilon: float
    text_epsilon: float
    """For a text of the median length."""
    best_guess: float
    """The likeliest token, given the noisy vector before the encoder."""
    trained: float
    """A classifier trained on the encoder's outputs."""
    nearest: float
    """The token nearest to the vector that is sent."""
    nearest_without_encoder: float
    utility_noise: float
    utility_encoder: float | None
    utility_denoised: float
    """With the posterior mean in the encoder's place."""

    @property
    def strongest(self) -> float:
        return max(self.best_guess, self.trained, self.nearest, self.nearest_without_encoder)


@dataclass(frozen=True)
class PooledFinding:
    sigma: float
    text_epsilon: float
    recovered: float
    """Of each text's distinct tokens, in any order."""
    utility: float
