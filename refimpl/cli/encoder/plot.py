"""An audit's findings as a picture: utility against token recovery, and against ε."""

import io
from pathlib import Path
from typing import Any, NamedTuple

from refimpl.cli.encoder.report import Report
from refimpl.container import write_atomically

SUFFIXES = (".png", ".svg", ".pdf")


class _Point(NamedTuple):
    sigma: float
    recovered: float
    epsilon: float
    utility: float


def write(path: Path, report: Report) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.8), layout="constrained")
    by_recovery, by_epsilon = figure.subplots(1, 2, sharey=True)
    for label, (style, points) in _curves(report).items():
        if not points:
            continue
        utility = [100 * point.utility for point in points]
        recovered = [100 * point.recovered for point in points]
        epsilons = [point.epsilon for point in points]
        for axes, x in ((by_recovery, recovered), (by_epsilon, epsilons)):
            axes.plot(x, utility, label=label, markersize=4, **style)
            if style["marker"] in "so":
                _name_sigmas(axes, x, utility, points, style["color"])
    for axes in (by_recovery, by_epsilon):
        axes.axhline(100 * report.clean_utility, color="0.75", linewidth=1, label="no noise")
    by_recovery.set(
        xlabel="tokens recovered by the strongest attacker, %",
        ylabel=f"{report.utility}, %",
        xlim=(0, 104),
        ylim=(0, 104),
    )
    by_epsilon.set(xlabel=f"ε of a text of {report.text_length} tokens", xscale="log")
    figure.suptitle(f"{report.model}; points are marked with σ", parse_math=False)
    figure.legend(
        *by_recovery.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    picture = io.BytesIO()
    figure.savefig(picture, format=path.suffix[1:].lower(), dpi=100)
    write_atomically(path, picture.getvalue())


def _curves(report: Report) -> dict[str, tuple[dict[str, str], list[_Point]]]:
    def tokens(field: str) -> list[_Point]:
        return [
            _Point(finding.sigma, finding.strongest, finding.text_epsilon, utility)
            for finding in report.per_token
            if (utility := getattr(finding, field)) is not None
        ]

    pooled = [_Point(f.sigma, f.recovered, f.text_epsilon, f.utility) for f in report.pooled]
    return {
        "tokens: noise alone": ({"color": "#c44e00", "marker": "v"}, tokens("utility_noise")),
        "tokens: encoder": ({"color": "#0b66c3", "marker": "o"}, tokens("utility_encoder")),
        "tokens: posterior mean": (
            {"color": "black", "marker": "x", "linestyle": ":"},
            tokens("utility_denoised"),
        ),
        "pooled embedding (tokens in any order)": ({"color": "#1b7f3b", "marker": "s"}, pooled),
    }


def _name_sigmas(
    axes: Any, x: list[float], y: list[float], points: list[_Point], colour: str
) -> None:
    for point, *place in zip(points, x, y, strict=True):
        text = f"{point.sigma:g}"
        axes.annotate(text, place, (3, -11), textcoords="offset points", fontsize=8, color=colour)
