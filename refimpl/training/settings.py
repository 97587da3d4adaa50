"""The arguments of a private estimator, checked."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from refimpl import checks
from refimpl.accounting import Budget
from refimpl.accounting.budget import check_budget
from refimpl.accounting.charges import check_unit
from refimpl.algorithms import METHODS, REGRESSION
from refimpl.dispatch import known_backend
from refimpl.inputs import labels, raw
from refimpl.inputs.encoding import Encoding, declarations
from refimpl.inputs.reading import TableReader
from refimpl.training.start import Start

_MOST_STEPS = 10**6


@dataclass(frozen=True)
class FitSettings:
    """Making one checks them."""

    epsilon: float
    delta: float | None
    unit: str | None
    budget: Budget | None
    random_state: int | None
    backend: str | None
    progress: bool
    classes: Any = None
    method: str = "auto"
    steps: int | None = None
    class_weight: Any = None
    columns: Any = None
    text: Any = None
    embedder: Any = None
    class_names: bool = False
    numeric: bool = False
    """Whether `y` holds a regression's targets."""
    start: Start | None = None

    def __post_init__(self) -> None:
        checks.positive("epsilon", self.epsilon)
        if self.delta is not None:
            checks.probability("delta", self.delta)
        check_unit(self.unit)
        if self.method not in list(METHODS):
            raise ValueError(f"method must be one of {', '.join(METHODS)}, not {self.method!r}")
        if self.start is not None and self.method != "auto":
            raise ValueError(f"a start needs the method 'auto', not {self.method!r}")
        weights = self.class_weight
        is_balanced = isinstance(weights, str) and weights == "balanced"
        if not (is_balanced or isinstance(weights, Mapping | None)):
            raise ValueError(f"class_weight must be 'balanced', a dict or None, not {weights!r}")
        if self.steps is not None and checks.integer("steps", self.steps, minimum=1) > _MOST_STEPS:
            raise ValueError(f"steps must be at most {_MOST_STEPS:,}")
        if self.random_state is not None:
            checks.integer("random_state", self.random_state, minimum=0)
        check_budget(self.budget)
        known_backend(self.backend)
        raw.own_embedder(self.embedder)
        if not self.has_text and self.embedder is not None and self.columns is not None:
            raise ValueError("with columns, an embedder needs text=, the columns that it embeds")

    @property
    def has_text(self) -> bool:
        return bool(TableReader(self.columns, self.text).text)

    @property
    def seed(self) -> int | None:
        return None if self.random_state is None else int(self.random_state)

    @property
    def algorithm(self) -> str:
        return REGRESSION if self.numeric else self.method

    def facts(self) -> dict[str, Any]:
        """What every worker, and a fit that resumes, must share. A checkpoint records these."""
        weights = self.class_weight
        if isinstance(weights, Mapping):
            pairs = labels.by_label(weights).items()
            weights = repr(
                sorted((str(k), checks.positive("a class's weight", v)) for k, v in pairs)
            )
        return {
            "method": self.algorithm,
            "steps": None if self.steps is None else int(self.steps),
            "seeded": self.random_state is not None,
            "classes_public": labels.is_listed(self.classes),
            "class_weight": weights,
            "columns": Encoding((*declarations(self.columns).values(),)).to_json() or None,
            "start": self.start and self.start.sha256,
        }
