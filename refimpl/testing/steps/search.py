"""What both searches share: calling the code on a batch, and the report."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from refimpl import checks
from refimpl.dispatch import Array
from refimpl.testing.report import Failure, Report, import_line, is_lacking, literal, raised
from refimpl.testing.steps.neighbours import Neighbours
from refimpl.testing.steps.outputs import Broke, Output, read_output
from refimpl.testing.steps.records import Batch, Pair
from refimpl.testing.target import PRECISIONS, CannotRun, Target
from refimpl.testing.time_limit import TimedOut, TimeLimit

RETURNS = "returns_an_output"
_MOST_NUMBERS = 2000
"""A larger pair is not spelled out in the code that reproduces it."""


class OutOfTime(Exception):
    """The search's `seconds` have passed."""


class Search:
    """One search of one function. A subclass says how to look, and how far it went."""

    name: ClassVar[str]
    """Of the public function."""
    subject: ClassVar[str]
    claim: ClassVar[str]
    """The name of the property that it is about."""
    false_alarm_rate: ClassVar[float] = 0.0

    def __init__(self, function: Callable[..., Any], space: Neighbours, **arguments: Any) -> None:
        """`arguments` are those that a repeat of the search needs, but for the record."""
        if not callable(function):
            raise TypeError(f"what is checked must be a function of a batch, not {function!r}")
        self.function, self.space, self.arguments = function, space, arguments
        self.limit = TimeLimit(checks.positive("timeout", arguments["timeout"]))
        self.failures: dict[str, Failure] = {}
        self.notes: dict[str, Failure] = {}
        self.dtypes = [field.dtype for field in space.fields]
        # Float64 may hold what was computed in float32.
        self.units = {PRECISIONS[n].unit for n in ("float32", *self.dtypes) if n in PRECISIONS}
        self.calls, self.latest_batch = 0, Batch()
        self.unjudged = self.power = ""
        """Why the claim could not be judged, if so; and the smallest fault that would show."""
        self.end = math.inf
        self.uploaded: dict[int, tuple[Array, Array]] = {}
        self.latest: Pair
        """The pair that is being tried, to which a hang is put down."""

    def look(self, given: Pair | None) -> None:
        """Record failures and notes: on the caller's pair, or else on those of the space."""
        raise NotImplementedError

    def effort(self) -> str:
        """How far the search went."""
        raise NotImplementedError

    def report(self, pair: Any) -> Report:
        given = None if pair is None else self.space.given(pair)
        backend, device, names = self.arguments["backend"], self.arguments["device"], self.dtypes
        dtype = "float64" if "float64" in names else next((n for n in names if "f" in n), names[0])
        settings = self.subject, backend, dtype, device, self.space.seed
        try:
            self.target = Target(backend, "float64" if dtype == "float64" else "float32", device)
            for name in (name for name in names if not hasattr(self.target.backend.xp, name)):
                raise CannotRun(f"{backend} has no {name}")
            with self.target.active(), self.limit:
                self.look(given)
        except CannotRun as error:
            not_run = dict.fromkeys((RETURNS, self.claim), str(error))
            return Report(*settings, (), tuple(self.failures.values()), (), not_run, 0.0)
        except TimedOut as error:
            self.fail(RETURNS, str(error), self.latest)
            self.unjudged = "the search ended at a call that hung"
        is_open = self.unjudged and self.claim not in self.failures
        not_run = {self.claim: self.unjudged} if is_open else {}
        passed = tuple(n for n in (RETURNS, self.claim) if n not in self.failures | not_run)
        outcomes = passed, tuple(self.failures.values()), tuple(self.notes.values()), not_run
        power = "" if self.failures else self.power
        return Report(*settings, *outcomes, self.false_alarm_rate, self.effort(), power)

    def outputs(self, batches: Sequence[Batch], runs: int = 1) -> list[Output]:
        """On the batches in turn, so many times."""

        def read(*arguments: Array) -> Output:
            self.calls += 1
            return read_output(self.function(*arguments), self.units)

        return [self.guarded(read, batch) for _ in range(runs) for batch in batches]

    def guarded(self, function: Callable[..., Any], batch: Batch) -> Any:
        """On the target's arrays. Raises `Broke`, `TimedOut`, `OutOfTime` or `CannotRun`."""
        if time.monotonic() > self.end:
            raise OutOfTime
        self.latest_batch = batch
        arguments = list(map(self._argument, batch, self.dtypes))
        try:
            return self.limit.call(function, *arguments)
        except (Broke, TimedOut, CannotRun, KeyboardInterrupt):
            raise
        except BaseException as error:  # an exit, a cancellation or a Rust panic too
            raise (CannotRun if is_lacking(error) else Broke)(raised(error)) from error

    def _argument(self, values: Array, name: str) -> Array:
        """A copy, since the code may write to it. A JAX array is kept until the code donates it."""
        backend = self.target.backend
        if backend.name == "numpy":
            return values.copy()
        if backend.name != "jax":
            dtype = backend.xp.bfloat16 if name == "bfloat16" else None
            return backend.xp.asarray(values.copy(), dtype=dtype, device=self.target.device)
        if not (kept := self.uploaded.get(id(values))) or kept[1].is_deleted():
            import jax

            if len(self.uploaded) > 4 * len(self.dtypes):
                self.uploaded.clear()
            # Unlike `asarray`, this compiles nothing. Without 64-bit integers it takes the widest.
            host = values.astype(backend.xp.bfloat16 if name == "bfloat16" else values.dtype)
            kept = self.uploaded[id(values)] = values, jax.device_put(host, self.target.device)
        return kept[1]

    def broke(self, error: Broke, pair: Pair, attempt: Callable[[Pair], object]) -> None:
        """Record the failure on the plainest pair on which `attempt` still breaks."""

        def breaks(pair: Pair) -> bool:
            try:
                attempt(pair)
            except Broke as again:
                self.fail(RETURNS, str(again), pair)
                return True
            return False

        self.fail(RETURNS, str(error), pair)
        self.space.plainer(self.space.smaller(pair, breaks), breaks)

    def fail(self, name: str, reason: str, pair: Pair, *values: Any, note: bool = False) -> None:
        """`values` are those found and expected, and the tolerance, as far as there are any."""
        if not (note and name in self.notes):
            inputs = dict(zip(("batch", "neighbour"), pair.batches(), strict=True))
            found, expected, tolerance = (*values, None, None, None)[:3]
            failure = Failure(name, reason, inputs, found, expected, tolerance, self._code(pair))
            (self.notes if note else self.failures)[name] = failure

    def _code(self, pair: Pair) -> str:
        if sum(values.size for values in pair.rows) > _MOST_NUMBERS:
            given = 'pair = failure.inputs["batch"], failure.inputs["neighbour"]'
        else:
            sides = (literal([values.tolist() for values in side]) for side in pair.batches())
            given = f"pair = {', '.join(sides)}"
        options = "".join(f"{key}={literal(value)}, " for key, value in self.arguments.items())
        fields = ", ".join(
            f"Field({', '.join(map(literal, vars(field).values()))})" for field in self.space.fields
        )
        call = f"{self.name}(implementation, record, {options}pair=pair)"
        setup = [import_line(self.function)]
        if adapter := getattr(self.function, "repeated_by", None):
            options = f"neighbours={self.arguments['neighbours']!r}, pair=pair"
            call, setup = adapter.format(pair=options), []
        lines = [
            f"from refimpl.testing import Field, {call.partition('(')[0]}",
            *setup,
            f"record = [{fields}]",
            given,
            f"report = {call}",
            "assert report.ok, report",
        ]
        return "\n".join(lines)
