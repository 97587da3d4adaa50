"""What a subject is made of: properties, the trial that calls the code, and the comparisons."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from array_api_compat import device, is_array_api_obj
from hypothesis.strategies import SearchStrategy, fixed_dictionaries

from refimpl.dispatch import Array, backend_of, to_host
from refimpl.testing.report import raised
from refimpl.testing.target import CannotRun, Precision, Target
from refimpl.testing.time_limit import TimeLimit


@dataclass
class Violation(Exception):
    """A property does not hold. Outside `Trial.definition`, that is taken to break privacy."""

    reason: str
    found: Any = None
    expected: Any = None
    tolerance: float | None = None


class Unreadable(Violation):
    """The implementation gave nothing to judge, so it is not known to be safe."""


class TimeIsUp(CannotRun):
    """The check's `seconds` have passed."""


class Expected(NamedTuple):
    values: Array
    tolerance: Array
    """Absolute, and broadcast against `values`."""


Inputs: TypeAlias = dict[str, Any]
"""A property's keyword arguments: Python literals and NumPy arrays."""
Strategy: TypeAlias = Callable[[str], SearchStrategy[Inputs]]
Cases: TypeAlias = Callable[[Precision], Iterable[Inputs]]
Vector: TypeAlias = tuple[Inputs, dict[str, Expected]]
"""The inputs of a fixed case, and each result by name."""
Vectors: TypeAlias = Callable[[Precision], Iterable[Vector]]
Test = TypeVar("Test", bound=Callable[..., None])


class Property(NamedTuple):
    name: str
    test: Callable[..., None]
    """Takes a `Trial` and the inputs, and raises `Violation`."""
    strategy: Strategy | None
    """From a dtype. A statistical property has none: a search would multiply its false alarms."""
    cases: Cases
    """Tried on every run, smallest first, so that no hard case is left to chance."""
    advisory: bool
    """refimpl meets it, but a sound implementation need not: it fails only a strict check."""
    harmless: bool
    """It is about the definition alone: to violate it breaks no privacy."""


@dataclass(frozen=True)
class Subject:
    vectors: Vectors | None = None
    """None where no one value is right."""
    dtypes: tuple[str, ...] = ("float64", "float32", "bfloat16")
    properties: dict[str, Property] = field(default_factory=dict)
    harmless: bool = False
    """Post-processing, which no fault can make less private."""
    examples: float = 1
    """The share of the usual number of generated inputs to try, if each takes long."""
    finds: str = "any error beyond rounding"
    """What a pass rules out."""

    def holds(
        self,
        strategy: Strategy | None = None,
        cases: Cases | None = None,
        *,
        advisory: bool = False,
        harmless: bool = False,
        name: str | None = None,
    ) -> Callable[[Test], Test]:
        """List a function as a property. With no source of inputs it is run once, on none."""
        fixed = cases or (lambda precision: [] if strategy else [{}])

        def add(test: Test) -> Test:
            kind = advisory, harmless or self.harmless
            claim = Property(name or test.__name__, test, strategy, fixed, *kind)
            self.properties[claim.name] = claim
            return test

        return add


def results(expected: Callable[..., Expected], *sources: Cases) -> Vectors:
    """The test vectors of a function: each fixed case, with the result that is expected."""
    return lambda precision: [
        (inputs, {"result": expected(**inputs, precision=precision)})
        for cases in sources
        for inputs in cases(precision)
    ]


def table(names: str, *rows: Any) -> Cases:
    """Fixed cases that suit every dtype: the inputs' names, and then a row of values for each."""
    return lambda precision: [dict(zip(names.split(), row, strict=True)) for row in rows]


def each(name: str, *values: Any) -> Cases:
    """The cases of a property with one input."""
    return table(name, *zip(values))


def generated(**inputs: SearchStrategy[Any]) -> Strategy:
    """Inputs that suit every dtype."""
    return lambda dtype: fixed_dictionaries(inputs)


class Trial:
    def __init__(self, implementation: Any, target: Target, limit: TimeLimit, end: float) -> None:
        self.implementation, self.target, self.precision = implementation, target, target.precision
        self.limit, self.end, self.false_alarm_rate = limit, end, 0.0
        self.resolved: dict[str, float] = {}
        """For each statistic, the least relative error that its tests find 19 times in 20."""
        self.departures: list[Violation] = []

    def keep_time(self) -> None:
        if time.monotonic() > self.end:
            raise TimeIsUp("time ran out; raise seconds")

    def resolves(self, what: str, tolerance: float) -> None:
        """A tolerance is six standard errors, so twice as large an error all but surely shows."""
        self.resolved[what] = min(self.resolved.get(what, 1), 2 * float(tolerance))

    @contextmanager
    def optional(self) -> Iterator[None]:
        """Code that lacks or refuses the setting which this block tries only departs."""
        try:
            yield
        except (TypeError, ValueError, AttributeError, NotImplementedError) as error:
            self.depart(raised(error))

    def depart(self, reason: str, *values: Any) -> None:
        """Record a fault that leaves privacy intact, and go on: it must not hide a worse one."""
        self.departures.append(Violation(reason, *values))

    @contextmanager
    def definition(self, provided: Callable[[], None] = lambda: None) -> Iterator[None]:
        """What is violated in this block is only a departure, if `provided` then holds."""
        try:
            yield
        except Unreadable:
            raise
        except Violation as seen:
            try:
                provided()
            except Violation:
                raise seen from None
            self.departures.append(seen)

    def output(self, *arguments: Any, shape: tuple[int, ...]) -> Array:
        """What the implementation returns for host `arguments`, on the host."""
        return self.read(self.call(self.implementation, *arguments), shape)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Hand `function` the target's copy of each host array, and see that it changes none."""
        self.keep_time()
        handed: list[tuple[int, Array, Array]] = []

        def convert(position: int, value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(convert(position, part) for part in value)
            if not isinstance(value, np.ndarray):
                return value
            array = self.target.array(value)
            handed.append((position, array, to_host(array).copy()))
            return array

        converted = [convert(i, value) for i, value in enumerate(arguments, start=1)]
        result = self.limit.call(function, *converted)
        for position, array, before in handed:
            if (after := to_host(array)).tobytes() != before.tobytes():
                self.depart(f"changed its input (argument {position})", after.copy(), before)
        return result

    def read(self, result: Any, shape: tuple[int, ...], *, finite: bool = True) -> Array:
        """`result` in float64 on the host, if it is the target's kind of array."""
        wanted = self.target.backend.name
        if not is_array_api_obj(result) or backend_of(result).name != wanted:
            raise Unreadable("returned a wrong type", type(result).__name__, f"a {wanted} array")
        if tuple(result.shape) != shape:
            raise Unreadable("returned a wrong shape", tuple(result.shape), shape)
        if result.dtype != self.target.dtype:
            self.depart("returned a wrong dtype", str(result.dtype), self.precision.name)
        if self.target.device is not None and device(result) != self.target.device:
            self.depart("returned a wrong device", str(device(result)), str(self.target.device))
        values = np.array(to_host(result), dtype=np.float64)
        if finite and not np.isfinite(values).all():
            what = "NaN" if np.isnan(values).any() else "an infinity"
            raise Unreadable(f"returned {what}", values, "finite values")
        return values


def number(result: Any) -> float:
    """A scalar result, which may be infinite."""
    if tuple(getattr(result, "shape", ())):
        raise Unreadable("returned a wrong shape", tuple(result.shape), ())
    if isinstance(result, bool) or not hasattr(result, "__float__"):
        raise Unreadable("returned a wrong type", type(result).__name__, "a number")
    if np.isnan(value := float(result)):
        raise Unreadable("returned NaN", value, "a number")
    return value


def pair(result: Any) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise Unreadable("returned a wrong type", type(result).__name__, "a pair")
    return result[0], result[1]


def require_close(what: str, found: Array, expected: Expected) -> None:
    excess = np.abs(found - expected.values) - expected.tolerance
    _require(f"{what} is wrong", excess, found, *expected)


def require_at_most(what: str, found: Array, bound: Array, tolerance: Array) -> None:
    _require(f"{what} is too large", found - bound - tolerance, found, bound, tolerance)


def require_at_least(what: str, found: Array, bound: Array, tolerance: Array) -> None:
    _require(f"{what} is too small", bound - found - tolerance, found, bound, tolerance)


def require_refusal(what: str, call: Callable[[], Any], kind: type[Exception] = Exception) -> None:
    try:
        call()
    except Violation:
        raise
    except kind:
        return
    raise Violation(f"accepted {what}", "no error", kind.__name__)


def _require(reason: str, excess: Array, *values: Array) -> None:
    """Report the worst entry. A NaN never passes."""
    excess, *arrays = np.broadcast_arrays(excess, *values)
    if not np.all(excess <= 0):
        index = tuple(map(int, np.unravel_index(excess.argmax(), excess.shape)))
        found, expected, tolerance = (float(array[index]) for array in arrays)
        place = f" at {list(index)}" if excess.size > 1 else ""
        raise Violation(reason + place, found, expected, tolerance)
