"""What an audit returns, as tables and as a picture. Recovery and utility lie between 0 and 1."""

import math
import os
from dataclasses import asdict, dataclass
from typing import Any

from refimpl import plots

TOKENS, POOLED = "noise on tokens", "pooled noise"
CODEBOOK, LABELLED_CODEBOOK = "codebook", "codebook with labels"
NOTHING = "nothing sent"

_ATTACKERS = "best_guess", "trained", "nearest", "nearest_without_encoder", "context", "beam_search"
_HEADINGS = {
    "token_epsilon": "epsilon, token",
    "text_epsilon": "epsilon, text",
    "nearest_without_encoder": "nearest, no encoder",
    "utility_noise": "noise alone",
    "utility_encoder": "encoder",
    "utility_denoised": "posterior mean",
    "encoder_sigma": "encoder's sigma",
    "found": "tokens found",
}
_STYLES = {
    TOKENS: {"color": "#c44e00", "marker": "o"},
    POOLED: {"color": "#1b7f3b", "marker": "s"},
    CODEBOOK: {"color": "#0b66c3", "marker": "^"},
    LABELLED_CODEBOOK: {"color": "#7a3fb0", "marker": "D"},
}
_NEAR = 3  # the height of a note, in % of utility
_GUIDE = {"color": "0.6", "linewidth": 1, "zorder": 0}


@dataclass(frozen=True)
class TokenResult:
    """Noise on each token, at one σ. `text_epsilon` is for a text of the median length.

    Each attacker's figure is the share of tokens that it names in place. `nearest` and `trained`
    read the encoder's output, and the others the noisy vectors, since a host may undo an encoder.
    `found` is the best attacker's share of a text's distinct tokens, in any order.

    The utilities are those of the noisy vectors, the encoder's output and the posterior mean.
    `encoder_sigma` is the noise that the encoder was trained for.
    """

    sigma: float
    token_epsilon: float
    text_epsilon: float
    best_guess: float
    trained: float
    nearest: float
    nearest_without_encoder: float
    utility_noise: float
    utility_encoder: float | None
    utility_denoised: float
    encoder_sigma: float | None
    context: float
    beam_search: float | None
    found: float

    @property
    def strongest(self) -> float:
        return max(getattr(self, attacker) or 0.0 for attacker in _ATTACKERS)

    @property
    def best_utility(self) -> float:
        repaired = [] if self.utility_encoder is None else [self.utility_encoder]
        return max(self.utility_noise, self.utility_denoised, *repaired)


@dataclass(frozen=True)
class PooledResult:
    """Noise on a text's pooled embedding, at one σ. `recovered` is a `Choice`'s `found`."""

    sigma: float
    text_epsilon: float
    recovered: float
    utility: float


@dataclass(frozen=True)
class CodebookResult:
    """A codebook of `size` codewords at one ε, fitted with the public labels if `labelled`."""

    text_epsilon: float
    labelled: bool
    size: int
    recovered: float
    utility: float


@dataclass(frozen=True)
class Choice:
    """One way to send a text. `found` is the share of its distinct tokens that the host names."""

    mechanism: str
    sigma: float | None
    text_epsilon: float
    delta: float
    found: float
    utility: float


@dataclass(frozen=True)
class AuditReport:
    """All of an audit's results. Printing it shows them as tables.

    `text_length` is the median number of tokens that get noise, `utility` names the measure, and
    `blind` is what a host achieves from the public texts alone.
    """

    model: str
    texts: int
    tokens: int
    text_length: int
    delta: float
    utility: str
    clean_utility: float
    per_token: list[TokenResult]
    pooled: list[PooledResult]
    codebook: list[CodebookResult]
    blind: Choice | None
    language_model: str | None

    @property
    def side_by_side(self) -> list[Choice]:
        """Every result, in one measure of the leak and one of utility."""
        choices = [
            Choice(TOKENS, t.sigma, t.text_epsilon, self.delta, t.found, t.best_utility)
            for t in self.per_token
        ]
        choices += [
            Choice(POOLED, r.sigma, r.text_epsilon, self.delta, r.recovered, r.utility)
            for r in self.pooled
        ]
        for r in self.codebook:
            name = LABELLED_CODEBOOK if r.labelled else CODEBOOK
            choices.append(Choice(name, None, r.text_epsilon, 0.0, r.recovered, r.utility))
        return choices + ([self.blind] if self.blind else [])

    def to_dict(self) -> dict[str, Any]:
        """Every figure, the derived ones too, as values that JSON can hold."""
        return asdict(self) | {
            "per_token": [{"strongest": t.strongest, **asdict(t)} for t in self.per_token],
            "side_by_side": list(map(asdict, self.side_by_side)),
        }

    def figure(self) -> Any:
        """A matplotlib figure of each mechanism's utility against its leak, and against ε."""
        figure = plots.new_figure()
        by_leak, by_epsilon = figure.subplots(1, 2, sharey=True)
        for name, style in _STYLES.items():
            choices = [choice for choice in self.side_by_side if choice.mechanism == name]
            if not choices:
                continue
            utility = [100 * choice.utility for choice in choices]
            leaks, epsilons = [100 * c.found for c in choices], [c.text_epsilon for c in choices]
            for axes, x in ((by_leak, leaks), (by_epsilon, epsilons)):
                axes.plot(x, utility, label=name, markersize=4, **style)
            # Each curve's notes lie on the side where, as a rule, no other curve runs.
            _annotate(by_leak, leaks, choices, right=name in (TOKENS, POOLED))
            if name in (TOKENS, POOLED):
                _annotate(by_epsilon, epsilons, choices, right=name == TOKENS)
        for axes in (by_leak, by_epsilon):
            axes.axhline(100 * self.clean_utility, label="no noise", **_GUIDE)
        if self.blind:
            by_leak.axvline(100 * self.blind.found, label="nothing sent", linestyle="--", **_GUIDE)
        by_leak.set(
            xlabel="distinct tokens found by the strongest attacker, %",
            ylabel=f"{self.utility}, %",
            xlim=(0, 110),
            ylim=(0, 104),
        )
        by_epsilon.set(xlabel=f"ε of sending one text of {self.text_length} tokens", xscale="log")
        by_epsilon.margins(x=0.14)
        figure.suptitle(self.model, parse_math=False)
        figure.legend(
            *by_leak.get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False
        )
        return figure

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Write `figure()` to a .png, .svg or .pdf file. This needs the `plot` extra."""
        plots.save(self.figure, path)

    def __str__(self) -> str:
        searched = f"; the beam search uses {self.language_model}" if self.language_model else ""
        epsilons = "token_epsilon", "text_epsilon"
        utilities = "utility_noise", "utility_encoder", "utility_denoised"
        parts = [
            f"{self.model}: {self.tokens} tokens in {self.texts} texts, delta {self.delta:g}",
            f"Tokens recovered in place, % (a median text has {self.text_length}; "
            f"a better attacker may exist{searched})",
            _table(self.per_token, "sigma", "strongest", *epsilons, *_ATTACKERS),
            f"Utility, %: {self.utility} ({100 * self.clean_utility:.1f} without noise)",
            _table(self.per_token, "sigma", *utilities, "encoder_sigma"),
        ]
        if self.pooled or self.codebook:
            parts += [
                "Side by side, % (distinct tokens found in any order; epsilon is for one sending)",
                _table(self.side_by_side, *Choice.__annotations__),
            ]
        return "\n\n".join(parts)


def _table(results: list[TokenResult] | list[Choice], *fields: str) -> str:
    """One row for each result."""
    columns = []
    for field in fields:
        heading = _HEADINGS.get(field, field.replace("_", " "))
        cells = [heading, *(_cell(field, getattr(result, field)) for result in results)]
        columns.append([cell.rjust(max(map(len, cells))) for cell in cells])
    return "\n".join(map("  ".join, zip(*columns, strict=True)))


def _cell(field: str, value: str | float | None) -> str:
    if value is None or isinstance(value, str):
        return value or "-"
    if field.endswith("epsilon"):  # rounded up, so that it is never understated
        return f"{math.ceil(10 * value) / 10:.1f}" if value < 1e15 else "huge"
    return f"{value:g}" if field.endswith(("sigma", "delta")) else f"{100 * value:.1f}"


def _annotate(axes: Any, x: list[float], choices: list[Choice], right: bool) -> None:
    """Mark each point with its σ, or else its ε, unless the last mark is in the way."""
    style = {"textcoords": "offset points", "fontsize": 8, "ha": "left" if right else "right"}
    colour, last = _STYLES[choices[0].mechanism]["color"], math.inf
    for choice, across in zip(choices, x, strict=True):
        if abs(100 * choice.utility - last) >= _NEAR:
            note = f"σ {choice.sigma:g}" if choice.sigma else f"ε {choice.text_epsilon:g}"
            last = 100 * choice.utility
            axes.annotate(note, (across, last), (5, -9) if right else (-6, 0), c=colour, **style)
