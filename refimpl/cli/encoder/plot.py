"""An audit's report as a picture: each mechanism's utility against its leak, and against ε."""

from pathlib import Path
from typing import Any

from refimpl.container import replacing
from refimpl.encoder.report import CODEBOOK, LABELLED_CODEBOOK, POOLED, TOKENS, AuditReport, Choice

SUFFIXES = (".png", ".svg", ".pdf")
# A colour, a marker, and where a point's note lies, in points.
_STYLES = {
    TOKENS: ("#c44e00", "o", (5, -10)),
    POOLED: ("#1b7f3b", "s", (5, -10)),
    CODEBOOK: ("#0b66c3", "^", (5, -10)),
    LABELLED_CODEBOOK: ("#7a3fb0", "D", (-5, 5)),
}
_GUIDE = {"color": "0.6", "linewidth": 1, "zorder": 0}


def write(path: Path, report: AuditReport) -> None:
    with replacing(path) as file:
        draw(report).savefig(file, format=path.suffix[1:].lower(), dpi=100)


def draw(report: AuditReport) -> Any:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.8), layout="constrained")
    by_leak, by_epsilon = figure.subplots(1, 2, sharey=True)
    for mechanism in _STYLES:
        choices = [choice for choice in report.side_by_side if choice.mechanism == mechanism]
        if choices:
            _curve(by_leak, [100 * choice.found for choice in choices], choices)
            _curve(by_epsilon, [choice.text_epsilon for choice in choices], choices)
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
    by_epsilon.margins(x=0.12)
    figure.suptitle(report.model, parse_math=False)
    figure.legend(
        *by_leak.get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False
    )
    return figure


def _curve(axes: Any, x: list[float], choices: list[Choice]) -> None:
    name, y = choices[0].mechanism, [100 * choice.utility for choice in choices]
    colour, marker, offset = _STYLES[name]
    axes.plot(x, y, label=name, color=colour, marker=marker, markersize=4)
    style = {"textcoords": "offset points", "fontsize": 8, "color": colour}
    for choice, *place in zip(choices, x, y, strict=True):
        note = f"σ {choice.sigma:g}" if choice.sigma else f"ε {choice.text_epsilon:g}"
        axes.annotate(note, place, offset, ha="left" if offset[0] > 0 else "right", **style)
