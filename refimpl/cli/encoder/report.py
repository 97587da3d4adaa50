"""An audit's findings, as tables or JSON."""

import json
import math
from dataclasses import asdict, dataclass

from refimpl.encoder.findings import PooledFinding, TokenFinding


@dataclass(frozen=True)
class Report:
    model: str
    texts: int
    tokens: int
    text_length: int
    """The median, in tokens that get noise."""
    delta: float
    utility: str
    clean_utility: float
    per_token: list[TokenFinding]
    encoder_sigmas: list[float | None]
    """For each finding, the sigma that its encoder was trained for."""
    pooled: list[PooledFinding]

    def to_json(self) -> str:
        facts = asdict(self)
        facts["per_token"] = [
            {"strongest": finding.strongest, **asdict(finding), "encoder_sigma": sigma}
            for finding, sigma in zip(self.per_token, facts.pop("encoder_sigmas"), strict=True)
        ]
        return json.dumps(facts)

    def to_text(self) -> str:
        parts = [
            f"{self.model}: {self.tokens} tokens in {self.texts} texts, delta {self.delta:g}",
            f"Tokens recovered, % (a median text has {self.text_length}; "
            "an attacker who uses context can do better)",
            _table([_leak_row(finding) for finding in self.per_token]),
            f"Utility, %: {self.utility} ({_percent(self.clean_utility)} without noise)",
            _table(list(map(_utility_row, self.per_token, self.encoder_sigmas))),
        ]
        if self.pooled:
            parts.append("Noise on the pooled embedding instead, % (tokens found in any order)")
            parts.append(_table([_pooled_row(finding) for finding in self.pooled]))
        return "\n\n".join(parts)


def _leak_row(finding: TokenFinding) -> dict[str, str]:
    return {
        "sigma": f"{finding.sigma:g}",
        "strongest": _percent(finding.strongest),
        "epsilon, token": _rounded_up(finding.token_epsilon),
        "epsilon, text": _rounded_up(finding.text_epsilon),
        "best guess": _percent(finding.best_guess),
        "trained": _percent(finding.trained),
        "nearest": _percent(finding.nearest),
        "nearest, no encoder": _percent(finding.nearest_without_encoder),
    }


def _utility_row(finding: TokenFinding, encoder_sigma: float | None) -> dict[str, str]:
    return {
        "sigma": f"{finding.sigma:g}",
        "noise alone": _percent(finding.utility_noise),
        "encoder": _percent(finding.utility_encoder),
        "posterior mean": _percent(finding.utility_denoised),
        "encoder's sigma": "-" if encoder_sigma is None else f"{encoder_sigma:g}",
    }


def _pooled_row(finding: PooledFinding) -> dict[str, str]:
    return {
        "sigma": f"{finding.sigma:g}",
        "tokens found": _percent(finding.recovered),
        "epsilon, text": _rounded_up(finding.text_epsilon),
        "utility": _percent(finding.utility),
    }


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{100 * share:.1f}"


def _rounded_up(epsilon: float) -> str:
    return f"{math.ceil(10 * epsilon) / 10:.1f}" if epsilon < 1e15 else "huge"


def _table(rows: list[dict[str, str]]) -> str:
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.rjust, line, widths)) for line in lines)
