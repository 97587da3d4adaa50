"""An audit's report as a picture: each mechanism's utility against its leak, and against ε."""

from pathlib import Path
from typing import Any

from refimpl.container import replacing
from refimpl.encoder.report import CODEBOOK, LABELLED_CODEBOOK, POOLED, TOKENS, AuditReport, Choice

SUFFIXES = (".png", ".svg", ".pdf")
_STYLES = {
    TOKENS: {"color": "#c44e00", "marker": "o"},
    POOLED: {"color": "#1b7f3b", "marker": "s"},
    CODEBOOK: {"color": "#0b66c3", "marker": "^"},
    LABELLED_CODEBOOK: {"color": "#7a3fb0", "marker": "D"},
}
_NEAR = 3  # points that are closer than this in utility, in %, share a note
_GUIDE = {"color": "0.6", "linewidth": 1, "zorder": 0}


def write(path: Path, report: AuditReport) -> None:
    with replacing(path) as file:
        draw(report).savefig(file, format=path.suffix[1:].lower(), dpi=100)


def draw(report: AuditReport) -> Any:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.8), layout="constrained")
    by_leak, by_epsilon = figure.subplots(1, 2, sharey=True)
    for name, style in _STYLES.items():
        choices = [choice for choice in report.side_by_side if choice.mechanism == name]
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
        axes.axhline(100 * report.clean_utility, label="no noise", **_GUIDE)
    if report.blind:
        by_leak.axvline(100 * report.blind.found, label="nothing sent", linestyle="--", **_GUIDE)
    by_leak.set(
        xlabel="distinct tokens found by the strongest attacker, %",
        ylabel=f"{report.utility}, %",
        xlim=(0, 110),
        ylim=(0, 104),
    )
    by_epsilon.set(xlabel=f"ε of sending one text of {report.text_length} tokens", xscale="log")
    by_epsilon.margins(x=0.14)
    figure.suptitle(report.model, parse_math=False)
    figure.legend(
        *by_leak.get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False
    )
    return figure


def _annotate(axes: Any, x: list[float], choices: list[Choice], right: bool) -> None:
    """Mark each point with its σ, or else its ε."""
    notes: list[tuple[str, float, float]] = []
    for choice, across in zip(choices, x, strict=True):
        value, up = choice.sigma or choice.text_epsilon, 100 * choice.utility
        if notes and abs(up - notes[-1][2]) < _NEAR:
            notes[-1] = (f"{notes[-1][0]}, {value:g}", *notes[-1][1:])
        else:
            notes.append((f"{'σ' if choice.sigma else 'ε'} {value:g}", across, up))
    colour = _STYLES[choices[0].mechanism]["color"]
    style = {"textcoords": "offset points", "fontsize": 8, "color": colour}
    offset, side = ((5, -9), "left") if right else ((-6, 0), "right")
    for note, *place in notes:
        axes.annotate(note, place, offset, ha=side, **style)
