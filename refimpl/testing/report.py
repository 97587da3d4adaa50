"""What a check found, as values, text and JSON, and the Python that shows a failure again."""

import json
import math
import sys
import textwrap
import traceback
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np

Verdict: TypeAlias = Literal["unsafe", "safe", "inconclusive"]


@dataclass(frozen=True, eq=False)
class Failure:
    """A property that does not hold, on the smallest input that was found.

    Attributes
    ----------
    property, reason, inputs
        The property's name, what went wrong, and the arguments that show it.
    found, expected, tolerance
        The values that were compared, and the absolute difference allowed, if there is one.
    code
        Python that raises `AssertionError` for as long as the fault is there.
    breaks_privacy
        False only if the fault is known to leave privacy intact, as too much noise does.

    Examples
    --------
    >>> from refimpl.testing import check
    >>> check("epsilon", lambda *_: 0.0, examples=0).failures[0].reason
    'epsilon is too small'
    """

    property: str
    reason: str
    inputs: dict[str, Any]
    found: Any
    expected: Any
    tolerance: float | None
    code: str
    breaks_privacy: bool = True

    def __str__(self) -> str:
        compared = {name: getattr(self, name) for name in ("found", "expected", "tolerance")}
        facts = self.inputs | {name: x for name, x in compared.items() if x is not None}
        width = max(map(len, facts), default=0)
        lines = [
            f"{name:{width}}  " + _shown(value).replace("\n", "\n" + " " * (width + 2))
            for name, value in facts.items()
        ]
        lines.append("This is not safe." if self.breaks_privacy else "By itself, this is safe.")
        body = "\n".join([*lines, "To reproduce:", textwrap.indent(self.code, "  ")])
        return f"{self.property}: {self.reason}\n{textwrap.indent(body, '  ')}"


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """What a check or a search found. Print it for a summary; it is true if it is `ok`.

    Attributes
    ----------
    subject, backend, dtype, device, seed
        The arguments of `check`.
    passed, failures
        The names of the properties that held, and a `Failure` for each that did not.
    notes
        Advisory properties that do not hold, such as a tight ε. They leave `ok` and `safe` true.
    not_run
        For each property that could not be judged, the reason and what it would take.
    false_alarm_rate
        At most this chance that the statistical tests which ran fail a correct implementation.
    effort
        How far a search of batches went.
    power
        The smallest fault that would have been found, which is what a pass is worth.

    Examples
    --------
    >>> from refimpl.testing import check, reference
    >>> print(check("epsilon", reference.epsilon, examples=0))
    epsilon on numpy float32 (cpu, seed 0): safe; 4 passed
    It would have found any error beyond rounding on its fixed cases.
    """

    subject: str
    backend: str
    dtype: str
    device: str
    seed: int
    passed: tuple[str, ...]
    failures: tuple[Failure, ...]
    notes: tuple[Failure, ...]
    not_run: dict[str, str]
    false_alarm_rate: float
    effort: str = ""
    power: str = ""

    @property
    def verdict(self) -> Verdict:
        """Unsafe if a failure breaks privacy, or else inconclusive if a property was not judged."""
        if any(failure.breaks_privacy for failure in self.failures):
            return "unsafe"
        return "inconclusive" if self.not_run else "safe"

    @property
    def ok(self) -> bool:
        """It is safe, and does not depart from the definition either."""
        return not self.failures and not self.not_run

    @property
    def safe(self) -> bool:
        """The verdict is safe: every property was judged, and no failure breaks privacy."""
        return self.verdict == "safe"

    def __bool__(self) -> bool:
        return self.ok

    def to_json(self) -> str:
        facts = {"verdict": self.verdict, "ok": self.ok, "safe": self.safe, **asdict(self)}
        return json.dumps(_plain(facts), allow_nan=False)

    def __repr__(self) -> str:
        """pytest shows this for a failed `assert`, and may keep only its ends."""
        grave = [failure.reason for failure in self.failures if failure.breaks_privacy]
        reasons = [*grave, *self.not_run.values(), *(failure.reason for failure in self.failures)]
        return f"{self.verdict}: {reasons[0]}\n{self}" if reasons else str(self)

    def __str__(self) -> str:
        departs = self.failures and self.verdict != "unsafe"
        verdict = f"{self.verdict}, but departs from the definition" if departs else self.verdict
        kinds = "passed", "failed", "noted", "not judged"
        counts = zip((self.passed, self.failures, self.notes, self.not_run), kinds, strict=True)
        lines = [
            f"{self.subject} on {self.backend} {self.dtype} ({self.device}, seed {self.seed}): "
            f"{verdict}; " + ", ".join(f"{len(names)} {kind}" for names, kind in counts if names)
        ]
        lines += filter(None, [self.effort, self.power])
        if self.false_alarm_rate:
            lines.append(f"The chance of a false alarm is at most {self.false_alarm_rate:.2g}.")
        lines += [f"\nfailed: {failure}" for failure in self.failures]
        for note in self.notes:
            values = (f"{n} {_shown(getattr(note, n))}" for n in ("found", "expected"))
            detail = f" ({', '.join(values)})" if isinstance(note.found, float) else ""
            lines.append(f"note: {note.property} does not hold: {note.reason}{detail}")
        for reason in dict.fromkeys(self.not_run.values()):
            names = ", ".join(name for name, why in self.not_run.items() if why == reason)
            lines.append(f"not judged: {reason} ({names})")
        return "\n".join(lines)


def _shown(value: Any) -> str:
    if isinstance(value, np.ndarray):
        text = np.array2string(value, separator=", ", threshold=60, floatmode="unique")
        return text if value.size <= 60 else f"{text}, of shape {value.shape}"
    return str(value)


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity, so those become strings."""
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, dict):
        return {str(name): _plain(part) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(part) for part in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return value if value is None or isinstance(value, int | str) else repr(value)


def import_line(implementation: Any) -> str:
    for module in (getattr(implementation, "__module__", None), "__main__"):
        for name, value in vars(sys.modules.get(module or "", object)).items():
            if value is implementation and module == "__main__":
                return f"implementation = {name}"
            if value is implementation:
                return f"from {module} import {name} as implementation"
    return "# First set `implementation` to the function or class that was checked."


def literal(value: Any) -> str:
    if isinstance(value, np.ndarray):
        dtype = "" if value.size else f", dtype={value.dtype.name!r}"
        return f"np.array({literal(value.tolist())}{dtype})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {literal(part)}" for key, part in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(literal, value)) + "]"
    if isinstance(value, float):
        return repr(float(value)) if math.isfinite(value) else f"float('{value}')"
    return repr(value)


def is_lacking(error: BaseException) -> bool:
    """Whether the code under test lacks an argument or a method, so that none of it ran."""
    caller = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][-1]
    if not caller.f_globals.get("__name__", "").startswith(f"{__package__}."):
        return False
    if isinstance(error, AttributeError):  # of the user's object, and not of what it returned
        owner = error.obj if isinstance(error.obj, type) else type(error.obj)
        return owner.__module__ not in ("builtins", "numpy", "torch")
    return isinstance(error, TypeError) and "argument" in str(error) and "must be" not in str(error)


def raised(error: BaseException) -> str:
    """The reason for a failure, with the line at which the code under test raised."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{Path(frame.filename).name}, line {frame.lineno}"
    return f"raised {type(error).__name__}: {error} ({place})"
