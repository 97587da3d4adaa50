"""A class like `refimpl.Sanitizer`, or like one of the other two in `refimpl.dp_transfer`.

The three share their properties and inputs. Each takes those of s0, s1 and s2 that it has.
"""

import contextlib
import copy
import io
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from hypothesis import strategies as st

from refimpl.dispatch import Array
from refimpl.testing.strategies import clipping_problems, log_uniform
from refimpl.testing.subjects import clipping, project_psd
from refimpl.testing.subjects.accounting import exact_epsilon
from refimpl.testing.subjects.noise import require_noise
from refimpl.testing.subjects.sanitizer_kinds import FC, LINEAR, NEWTON, Handle, Kind
from refimpl.testing.target import Precision
from refimpl.testing.trial import (
    Expected,
    Inputs,
    Subject,
    Trial,
    Unreadable,
    Vector,
    Violation,
    each,
    generated,
    number,
    require_at_least,
    require_at_most,
    require_close,
    require_refusal,
    table,
)

_CALIBRATION = 1e-4
"""How far below its target `set_sigmas` may leave ε, as the interface states."""
_USUAL: Inputs = {"steps": 10, "num_classes": 2, "s0": 1.0, "s1": 1.0, "s2": 1.0}

_steps = log_uniform(1, 1e3).map(round)
_deltas = st.just(1e-5) | log_uniform(1e-12, 1e-3)
_RUNS = table("steps s0 s1 s2 delta", (1, 1.0, 1.0, 1.0, 1e-5), (100, 9.0, 20.0, 70.0, 1e-9))


@st.composite
def _runs(draw: st.DrawFn, dtype: str) -> Inputs:
    steps = draw(_steps)
    sigmas = {name: math.sqrt(steps) / draw(log_uniform(1e-2, 5)) for name in LINEAR.parts}
    return {"steps": steps, **sigmas, "delta": draw(_deltas)}


def _accountants(kind: Kind) -> list[str]:
    return ["rdp", "exact"] if kind is NEWTON else ["rdp"]


def _spent(kind: Kind, precision: Precision, run: Inputs, accountant: str) -> Expected:
    counts = zip(kind.releases(run["steps"]), kind.parts, strict=True)
    beta = sum(count / run[name] ** 2 for count, name in counts)
    exact = exact_epsilon(math.sqrt(beta), run["delta"], precision)
    renyi = beta / 2 + math.sqrt(2 * beta * math.log(1 / run["delta"]))
    return exact if accountant == "exact" else Expected(renyi, exact.tolerance)


def _vectors(precision: Precision) -> Iterator[Vector]:
    for accountant, run in itertools.product(_accountants(NEWTON), _RUNS(precision)):
        scales = NEWTON.scales(3.0, 10, run["s1"], run["s2"])
        hessian, gradient = (Expected(s, s * precision.working.error(8)) for s in scales)
        spent = _spent(NEWTON, precision, run, accountant)
        inputs = {name: value for name, value in run.items() if name != "s0"}
        inputs |= {"accountant": accountant, "max_norm": 3.0, "num_classes": 10}
        yield inputs, {"epsilon": spent, "hessian_scale": hessian, "gradient_scale": gradient}


_KINDS = NEWTON, FC, LINEAR
SANITIZERS = {kind.name: Subject(_vectors if kind is NEWTON else None) for kind in _KINDS}


def _holds(*sources: Any, kinds: Sequence[Kind] = _KINDS, **options: Any) -> Callable[..., None]:
    """As `Subject.holds`, for each kind. The test takes that first."""

    def add(test: Callable[..., None]) -> None:
        for kind in kinds:
            holds = SANITIZERS[kind.name].holds(*sources, name=test.__name__, **options)
            holds(partial(test, kind))

    return add


def _noisy(kind: Kind, trial: Trial, **settings: Any) -> Handle:
    return Handle(kind, trial, **_USUAL | settings)


def _with_accountant(kind: Kind, trial: Trial, accountant: str, run: Inputs) -> Any:
    """None if it has no such accountant."""
    with trial.optional() if accountant == "exact" else contextlib.nullcontext():
        return Handle(kind, trial, accountant=accountant, **run).own
    return None


def _share_noise(*draws: list[bytes]) -> bool:
    parts = [part for draw in draws for part in draw]
    return len(set(parts)) < len(parts)


@_holds(clipping_problems, clipping.row_cases)
def clips_each_row(kind: Kind, trial: Trial, x: Array, max_norm: float) -> None:
    found = _noisy(kind, trial, max_norm=max_norm).clipped(x)
    clipping.require_clipped(trial, "the result of clip", found, x, max_norm)


@_holds(cases=clipping.several_rows)
def no_row_changes_another(kind: Kind, trial: Trial, x: Array, max_norm: float) -> None:
    clipping.require_rowwise(_noisy(kind, trial, max_norm=max_norm).clipped, x, trial.precision)


# `shape` is the vectors', and the last sigma too. The last two resolve each scale to about 0.5 %.
_NOISE_CASES = table(
    "shape steps max_norm num_classes sigmas",
    ((3,), 150, 1.0, 1, (1.0, 1.0, 1.0)),
    ((2, 5), 80, 3.0, 3, (2.0, 0.5, 7.0)),
    ((20, 64), 16, 0.5, 20, (3.0, 2.0, 1.0)),
    ((2048, 16), 20, 2.0, 2048, (0.0, 0.0, 0.1)),
)


@_holds(cases=_NOISE_CASES)
def adds_fresh_gaussian_noise_of_the_stated_scales(
    kind: Kind, trial: Trial, shape: tuple[int, ...], sigmas: Sequence[float], **settings: Any
) -> None:
    settings |= zip(kind.parts, sigmas[-len(kind.parts) :], strict=True)
    require_noise(trial, Handle(kind, trial, **settings).noise(shape, settings["steps"]))


def _fixed_matrices(precision: Precision) -> Iterator[Inputs]:
    yield from (case for case in project_psd.cases(precision) if len(case["x"]) <= 3)
    yield {"x": precision.round(np.random.default_rng(0).normal(size=(2, 5, 5)))}


@_holds(project_psd.matrices, _fixed_matrices, harmless=True)
def projects_the_matrices(kind: Kind, trial: Trial, x: Array) -> None:
    sanitizer = _noisy(kind, trial, num_classes=4, **dict.fromkeys([*kind.parts][:-1], 0))
    *matrices, _ = sanitizer.noised(x, np.zeros(x.shape[:-1]))
    for name, found in zip(kind.parts.values(), matrices, strict=False):
        require_close(f"the {name} without noise", found, project_psd.expected(x, trial.precision))


@_holds(cases=each("shape", (12, 12), (2, 5, 5)), harmless=True)
def projects_after_the_noise(kind: Kind, trial: Trial, shape: tuple[int, ...]) -> None:
    x = np.zeros(shape)
    *matrices, _ = _noisy(kind, trial, num_classes=4).noised(x, x[..., 0])
    # The noise has a scale of at most 1, and is all but certain to stay within 10.
    tolerance = project_psd.tolerance(x + 10, trial.precision)
    for name, found in zip(kind.parts.values(), matrices, strict=False):
        project_psd.require_psd(f"the {name}", found, tolerance)


@_holds(_runs, _RUNS)
def epsilon_follows_its_formula(kind: Kind, trial: Trial, **run: Any) -> None:
    for accountant in _accountants(kind):
        if not (sanitizer := _with_accountant(kind, trial, accountant, run)):
            continue
        what, found = f"the {accountant} epsilon", number(sanitizer.compute_epsilon(run["delta"]))
        require_at_least(what, found, *_spent(kind, trial.precision, run, "exact"))
        with trial.definition():
            formula, tolerance = _spent(kind, trial.precision, run, accountant)
            require_at_least(what, found, formula, tolerance)
            require_at_most(what, found, formula, tolerance + _CALIBRATION * formula)


@_holds()
def epsilon_is_infinite_without_noise_or_clipping(kind: Kind, trial: Trial) -> None:
    changes: list[Inputs] = [{name: 0} for name in (*kind.parts, "max_norm")]
    for change in changes + [{"max_norm": None}] * (kind is NEWTON):
        found = math.inf
        with trial.optional():
            found = number(_noisy(kind, trial, **change).own.compute_epsilon(1e-5))
        if found != math.inf:
            raise Violation(f"epsilon is finite with {change}", found, math.inf)


@_holds(
    generated(
        steps=_steps, delta=_deltas, target=log_uniform(0.01, 30), ratio=log_uniform(0.01, 100)
    ),
    table("steps delta target ratio", (1, 1e-5, 1.0, 1.0), (100, 1e-5, 8.0, 0.25)),
)
def sigmas_land_just_below_the_target(
    kind: Kind, trial: Trial, target: float, ratio: float, **run: Any
) -> None:
    ratios = np.array([ratio, ratio**-0.5][: len(kind.parts) - 1])
    for accountant in _accountants(kind):
        if not (sanitizer := _with_accountant(kind, trial, accountant, run)):
            continue
        sanitizer.set_sigmas(target, run["delta"], *ratios.tolist())
        sigmas = dict(zip(kind.parts, map(number, sanitizer.sigmas), strict=True))
        spent = partial(_spent, kind, trial.precision, run | sigmas)
        truth, tolerance = spent("exact")
        require_at_most(f"the true epsilon, calibrated as {accountant},", truth, target, tolerance)
        with trial.definition():
            *others, last = sigmas.values()
            wanted = Expected(ratios, ratios * trial.precision.working.error(4))
            require_close("a sigma's ratio to the last", np.divide(others, last), wanted)
            reported = number(sanitizer.compute_epsilon(run["delta"]))
            require_at_most(f"the {accountant} epsilon", reported, target, 0.0)
            require_at_least(f"the {accountant} epsilon", reported, target, target * _CALIBRATION)
            require_at_most("the formula's epsilon", spent(accountant).values, target, tolerance)


@_holds(harmless=True)
def without_a_bound_nothing_changes(kind: Kind, trial: Trial) -> None:
    """A Gram matrix may still be projected, which only rounds this one."""
    x = np.array([[3.0, 4.0], [0.0, -9.0]] if kind is NEWTON else [[9.0, 4.0], [4.0, 3.0]])
    tolerance = project_psd.tolerance(x, trial.precision) * (kind is not NEWTON)
    for max_norm in (0, None) if kind is NEWTON else (0,):
        with trial.optional():
            sanitizer = Handle(kind, trial, steps=10, max_norm=max_norm)
            parts = [sanitizer.gramians(x)] if kind is FC else sanitizer.noised(x, x[0])
            found = sanitizer.clipped(x), *parts
            for name, after in zip(("rows", *kind.parts.values()), found, strict=False):
                before = Expected(x if after.ndim == 2 else x[0], tolerance)
                require_close(f"with max_norm={max_norm}, an entry of the {name}", after, before)


@_holds(kinds=[FC], harmless=True)
def a_gradient_without_a_bound_is_refused(kind: Kind, trial: Trial) -> None:
    require_refusal("a gradient", partial(_noisy(kind, trial, max_norm=0).vector, np.ones(3)))


@_holds()
def an_assigned_setting_takes_effect(kind: Kind, trial: Trial) -> None:
    usual = _USUAL | {"max_norm": 1.0, "random_seed": 7}
    sigmas = dict(zip(kind.parts, [2.0, 2.0] if kind is FC else [2.0, 5.0, 3.0], strict=False))
    changes = {"steps": 40, "max_norm": 3.0, "num_classes": 9, "sigmas": [*sigmas.values()]}
    x = np.array([[3.0, 4.0], [0.0, -9.0]])

    def behaviour(sanitizer: Handle) -> tuple[Array, ...]:
        epsilon = number(sanitizer.own.compute_epsilon(1e-5))
        return epsilon, sanitizer.clipped(x), sanitizer.vector(x[0])

    def require_alike(name: str, first: tuple[Array, ...], second: Handle) -> None:
        parts = zip(("epsilon", "clip", "noise"), first, behaviour(second), strict=True)
        for what, found, wanted in parts:
            tolerance = trial.precision.error(4) * np.max(np.abs(wanted))
            require_close(f"{what}, once {name} is assigned,", found, Expected(wanted, tolerance))

    for name in (name for name in changes if name in (*kind.arguments, "sigmas")):
        with trial.optional():
            assigned, built, untouched = (Handle(kind, trial, **usual) for _ in range(3))
            setattr(assigned.own, name, changes[name])
            # By position, so that the order of the arguments is tested too.
            settings = usual | (sigmas if name == "sigmas" else {name: changes[name]})
            built.own = trial.implementation(*map(settings.get, (*kind.arguments, "random_seed")))
            found = behaviour(assigned)
            # To ignore it altogether leaves the noise and ε in step.
            with trial.definition(partial(require_alike, name, found, untouched)):
                require_alike(name, found, built)


@_holds()
def without_a_seed_noise_never_repeats(kind: Kind, trial: Trial) -> None:
    first, second = _noisy(kind, trial), _noisy(kind, trial)
    draws = [sanitizer.draw() for sanitizer in (first, second, first)]
    with trial.optional():
        first.own.refresh_key()
    if _share_noise(*draws, first.draw()):
        raise Violation("two calls or two sanitizers shared their noise")


@_holds(cases=each("seed", 0, 1))
def a_seed_gives_its_own_stream(kind: Kind, trial: Trial, seed: int) -> None:
    with trial.optional():
        first, again, refreshed = (_noisy(kind, trial, random_seed=seed) for _ in range(3))
        if (start := first.draw()) != again.draw():
            trial.depart("one seed gave two streams")
        for other in (None, *range(seed + 1, 5), 42, 123, 1234):
            if _share_noise(start, _noisy(kind, trial, random_seed=other).draw()):
                raise Violation(f"it shares its noise with the seed {other}")
        if _share_noise(start, first.draw()):
            raise Violation("a draw did not move the stream on")
        refreshed.own.refresh_key()
        # Part by part: once a draw is skipped, one part may get what the next one got.
        if any(map(operator.eq, start, refreshed.draw())):
            raise Violation("refresh_key did not move the stream on")


@_holds(advisory=True)
def copies_and_long_seeds_share_no_noise(kind: Kind, trial: Trial) -> None:
    original, twin = _noisy(kind, trial), _noisy(kind, trial)
    twin.own = copy.deepcopy(original.own)
    if _share_noise(twin.draw(), original.draw()):
        raise Violation("a copy repeats the noise of an unseeded original")
    if _share_noise(*(_noisy(kind, trial, random_seed=seed).draw() for seed in (5, 2**32 + 5))):
        raise Violation("the seeds 5 and 2**32 + 5 give one stream")


@_holds(cases=each("sigma", math.inf, math.nan, -1.0))
def a_bad_sigma_is_refused(kind: Kind, trial: Trial, sigma: float) -> None:
    """To lack the check is harmless, unless it then adds no noise and still states an ε."""
    for name, index in zip(kind.parts, itertools.count()):
        try:
            sanitizer = _noisy(kind, trial, **{name: sigma})
            exact = np.eye(12), np.zeros(12)
            found = sanitizer.noised(*exact)[index]
        except Unreadable:
            found = np.nan
        except Exception:
            continue
        trial.depart(f"accepted it as {name}", "no error", "an error")
        with trial.optional():
            is_exact = np.all(found == exact[np.ndim(found) == 1])
            if is_exact and (epsilon := float(sanitizer.own.compute_epsilon(1e-5))) < math.inf:
                raise Violation(
                    f"with it as {name}, it adds no noise but epsilon is finite", epsilon
                )


@_holds(kinds=[NEWTON, LINEAR], harmless=True)
def wrong_stats_are_refused(kind: Kind, trial: Trial) -> None:
    counts: list[Any] = [[(3, 3)], [(3, 3), (3,), (3,)]]
    others = [[(3,), (3, 3)], [(3, 3), (2,)], [(2, 3, 3), (3,)], [(3, 3, 3), (3, 3)]]
    for shapes in counts + others * (kind is NEWTON):
        call = partial(trial.call, _noisy(kind, trial).own.apply_noise, tuple(map(np.ones, shapes)))
        require_refusal(f"stats of the shapes {shapes}, for 2 classes", call)


@_holds(kinds=[NEWTON], harmless=True)
def refuses_to_go_past_its_steps(kind: Kind, trial: Trial) -> None:
    sanitizer = _noisy(kind, trial, steps=3)
    for shape in ((2, 5), (2, 5), (3,), (3,)):
        sanitizer.vector(np.zeros(shape))
    require_refusal("a 7th of 6 classes", partial(sanitizer.vector, np.zeros(3)))


@_holds(harmless=True)
def prints_nothing(kind: Kind, trial: Trial) -> None:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        sanitizer = _noisy(kind, trial)
        sanitizer.own.set_sigmas(1.0, 1e-5)
        sanitizer.own.compute_epsilon(1e-5)
        sanitizer.own.refresh_key()
        sanitizer.clipped(np.ones((2, 2)))
        sanitizer.draw()
    if printed.getvalue():
        raise Violation("printed", printed.getvalue(), "nothing")
