"""The figures that an audit returns. Recovery and utility are shares between 0 and 1."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

# What an audit tries by default:
POOLED_SIGMAS = (0.01, 0.05, 0.1, 0.15, 0.25, 0.5)
CODEBOOK_EPSILONS = (4.0, 8.0, 12.0)
BEAM_WIDTH = 8

TOKENS, POOLED = "noise on tokens", "pooled noise"
CODEBOOK, LABELLED_CODEBOOK = "codebook", "codebook with labels"
NOTHING = "nothing sent"


@dataclass(frozen=True)
class TokenResult:
    """The audit of one noise scale, with noise on each token."""

    sigma: float
    token_epsilon: float
    text_epsilon: float  # for a text of the median length
    # The share of tokens that each attacker recovers:
    best_guess: float  # the likeliest token, given the noisy vector before the encoder
    trained: float  # a classifier that was trained on the encoder's outputs
    nearest: float  # the token nearest to the vector that is sent
    nearest_without_encoder: float
    # The model's utility on the noisy vectors, the encoder's outputs and the posterior means:
    utility_noise: float
    utility_encoder: float | None
    utility_denoised: float
    encoder_sigma: float | None  # the noise that the encoder was trained for
    # The share that is recovered from whole texts of noisy vectors, before the encoder:
    context: float | None = None  # by forward-backward over the public texts' n-grams
    beam_search: float | None = None  # with a language model too, if one was given
    found: float | None = None  # the best attacker's share of distinct tokens, in any order

    @property
    def strongest(self) -> float:
        alone = self.best_guess, self.trained, self.nearest, self.nearest_without_encoder
        return max(*alone, self.context or 0.0, self.beam_search or 0.0)

    @property
    def best_utility(self) -> float:
        repaired = [] if self.utility_encoder is None else [self.utility_encoder]
        return max(self.utility_noise, self.utility_denoised, *repaired)


@dataclass(frozen=True)
class PooledResult:
    """The audit of one noise scale, with noise on a text's pooled embedding."""

    sigma: float
    text_epsilon: float
    recovered: float  # the share of each text's distinct tokens, in any order
    utility: float


@dataclass(frozen=True)
class CodebookResult:
    """The audit of one ε, with a codeword in place of a text's pooled embedding."""

    text_epsilon: float  # with δ = 0
    labelled: bool  # whether the codebook was fitted with the public labels
    size: int
    recovered: float  # as for pooled noise
    utility: float


@dataclass(frozen=True)
class Choice:
    """One way to send a text, in the measures that all of them share."""

    mechanism: str
    sigma: float | None
    text_epsilon: float
    delta: float
    found: float  # the share of each text's distinct tokens, in any order
    utility: float


@dataclass(frozen=True)
class AuditReport:
    """All of an audit's results. Printing it shows them as tables."""

    model: str
    texts: int
    tokens: int
    text_length: int  # the median number of tokens that get noise
    delta: float
    utility: str  # the name of the measure
    clean_utility: float
    per_token: list[TokenResult]
    pooled: list[PooledResult]
    codebook: Sequence[CodebookResult] = ()
    blind: Choice | None = None  # what a host achieves from the public texts alone
    language_model: str | None = None

    @property
    def side_by_side(self) -> list[Choice]:
        """Every result, in one measure of the leak and one of utility."""
        choices = []
        for t in self.per_token:
            found = t.strongest if t.found is None else t.found  # all that an older report has
            choices.append(
                Choice(TOKENS, t.sigma, t.text_epsilon, self.delta, found, t.best_utility)
            )
        choices += [
            Choice(POOLED, r.sigma, r.text_epsilon, self.delta, r.recovered, r.utility)
            for r in self.pooled
        ]
        for r in self.codebook:
            name = LABELLED_CODEBOOK if r.labelled else CODEBOOK
            choices.append(Choice(name, None, r.text_epsilon, 0.0, r.recovered, r.utility))
        return choices + ([self.blind] if self.blind else [])

    def __str__(self) -> str:
        searched = f"; the beam search uses {self.language_model}" if self.language_model else ""
        parts = [
            f"{self.model}: {self.tokens} tokens in {self.texts} texts, delta {self.delta:g}",
            f"Tokens recovered in place, % (a median text has {self.text_length}; "
            f"a better attacker may exist{searched})",
            _table(
                self.per_token,
                sigma="sigma",
                strongest="strongest",
                token_epsilon="epsilon, token",
                text_epsilon="epsilon, text",
                best_guess="best guess",
                trained="trained",
                nearest="nearest",
                nearest_without_encoder="nearest, no encoder",
                context="context",
                beam_search="beam search",
            ),
            f"Utility, %: {self.utility} ({100 * self.clean_utility:.1f} without noise)",
            _table(
                self.per_token,
                sigma="sigma",
                utility_noise="noise alone",
                utility_encoder="encoder",
                utility_denoised="posterior mean",
                encoder_sigma="encoder's sigma",
            ),
        ]
        if self.pooled or self.codebook:
            parts += [
                "Side by side, % (distinct tokens found in any order; epsilon is for one sending)",
                _table(
                    self.side_by_side,
                    mechanism="mechanism",
                    sigma="sigma",
                    text_epsilon="epsilon, text",
                    delta="delta",
                    found="tokens found",
                    utility="utility",
                ),
            ]
        return "\n\n".join(parts)


def _table(results: list[TokenResult] | list[Choice], **headings: str) -> str:
    """One row for each result, with the fields that `headings` names."""
    columns = []
    for field, heading in headings.items():
        cells = [heading, *(_cell(field, getattr(result, field)) for result in results)]
        columns.append([cell.rjust(max(map(len, cells))) for cell in cells])
    return "\n".join(map("  ".join, zip(*columns, strict=True)))


def _cell(field: str, value: str | float | None) -> str:
    if value is None or isinstance(value, str):
        return value or "-"
    if field.endswith("epsilon"):  # rounded up, so that it is never understated
        return f"{math.ceil(10 * value) / 10:.1f}" if value < 1e15 else "huge"
    return f"{value:g}" if field.endswith(("sigma", "delta")) else f"{100 * value:.1f}"
