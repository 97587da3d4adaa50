"""Three subjects whose outputs are integers.

`integer_noise` and `integer_laplace` are f(x, scale), on integers. The noise may be *discrete*,
with chances in proportion to the density at each integer, or be the continuous noise, *rounded*.

`exponential` is f(scores, epsilon, sensitivity). For each row of scores it returns an index, with
a chance in proportion to exp(ε · score / 2Δ) (McSherry and Talwar 2007).
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import scipy
from array_api_compat import is_array_api_obj

from refimpl.dispatch import Array, to_host
from refimpl.testing.subjects.noise import (
    FALSE_ALARM,
    GAUSSIAN,
    LAPLACE,
    Law,
    Sample,
    require_noise,
)
from refimpl.testing.target import Precision
from refimpl.testing.trial import Inputs, Subject, Trial, Unreadable, Violation, table


def _integers(trial: Trial, *arguments: Any, shape: tuple[int, ...]) -> Array:
    """The implementation's result, from any dtype or from a list."""
    result = trial.call(trial.implementation, *arguments)
    if not (is_array_api_obj(result) or isinstance(result, list)):
        raise Unreadable("returned a wrong type", type(result).__name__, "an array or a list")
    values = np.array(result if isinstance(result, list) else to_host(result), np.float64)
    if values.shape != shape:
        raise Unreadable("returned a wrong shape", values.shape, shape)
    if np.any(values % 1 != 0):
        raise Unreadable("returned what is not a whole number", values, "whole numbers")
    return values


def _chances(law: Law, rounded: bool, scale: float) -> Array:
    """Of 0, 1, 2 and so on. The negative numbers mirror them."""
    k, standard = np.arange(math.ceil(36 * scale) + 1), getattr(scipy.stats, law.distribution)
    if rounded:
        return standard.sf((k - 0.5) / scale) - standard.sf((k + 0.5) / scale)
    density = standard.pdf(k / scale)
    return density / (2 * density.sum() - density[0])


def _misfit(trial: Trial, noise: Array, law: Law, rounded: bool, scale: float) -> Violation | None:
    """Each integer is spread evenly over its quantiles. That gives the continuous law exactly."""
    chances = _chances(law, rounded, scale)
    k = np.minimum(np.abs(noise), len(chances) - 1).astype(int)
    tails = (
        np.cumsum(chances[::-1])[::-1][k] - np.random.default_rng(0).random(k.shape) * chances[k]
    )
    z = np.where(noise < 0, -1, 1) * getattr(scipy.stats, law.distribution).isf(tails.clip(1e-300))
    known = len(trial.departures)
    try:
        require_noise(trial, {"the noise": Sample(z, np.zeros(z.shape))}, law)
    except Violation as seen:
        trial.departures.append(seen)
    found, trial.departures = trial.departures[known:], trial.departures[:known]
    return found[-1] if found else None


def _larger_scale(noise: Array, law: Law, rounded: bool, scale: float) -> float | None:
    """The one that gives the noise's moment, if that is from 1 to 100 times `scale`."""
    moment = law.scale_of(noise) ** law.power

    def excess(scale: float) -> float:
        chances = _chances(law, rounded, scale)
        return float(2 * chances @ np.arange(len(chances)) ** law.power - moment)

    is_between = excess(scale) < 0 < excess(100 * scale)
    return scipy.optimize.brentq(excess, scale, 100 * scale) if is_between else None


def _adds_it(
    law: Law, trial: Trial, shape: tuple[int, ...], calls: int, scale: float, reach: int
) -> None:
    x = np.linspace(-reach, reach, math.prod(shape)).astype(np.int64).reshape(shape)
    noise = np.stack([_integers(trial, x, scale, shape=shape) for _ in range(calls)]) - x
    misfit = partial(_misfit, trial, noise, law)
    if not ((seen := misfit(False, scale)) and misfit(True, scale)):
        return
    for rounded in (False, True):
        if (own := _larger_scale(noise, law, rounded, scale)) and not misfit(rounded, own):
            return trial.depart("the scale of the noise is too large", own, scale)
    raise seen


_NOISE_CASES = table(
    "shape calls scale reach",
    ((1,), 300, 1.0, 0),
    ((3, 5), 150, 0.5, 7),
    ((1031,), 4, 30.0, 0),
    ((4099,), 4, 1.5, 2**30),  # in float32, the noise would be lost
    ((257, 257), 4, 2.5, 0),
)
INTEGER_NOISE, INTEGER_LAPLACE = Subject(), Subject()
for _subject, _law in ((INTEGER_NOISE, GAUSSIAN), (INTEGER_LAPLACE, LAPLACE)):
    _name = f"adds_fresh_discrete_or_rounded_{_law.name.lower()}_noise"
    _subject.holds(cases=_NOISE_CASES, name=_name)(partial(_adds_it, _law))


EXPONENTIAL = Subject(finds="an ε that is 10 % too large")
_DRAWS = 20_000


def _permute_and_flip(logits: Array) -> Array:
    """Its chances (McKenna and Sheldon 2020), which are also those of exponential noisy max."""
    coins = np.exp(logits - logits.max(axis=-1, keepdims=True))
    nodes, weights = np.polynomial.legendre.leggauss(logits.shape[-1])
    misses = 1 - coins[..., None] * (nodes + 1) / 2
    return coins * ((misses.prod(axis=-2, keepdims=True) / misses) @ weights) / 2


def _miscount(trial: Trial, counts: Array, chances: Array, slack: Array = 0.0) -> Violation | None:
    """Each count is binomial, with a chance that rounding may move by the factor e^slack."""
    trial.false_alarm_rate += FALSE_ALARM
    risk, binomial = FALSE_ALARM / (2 * counts.size), scipy.stats.binom
    fewest = binomial.ppf(risk, _DRAWS, chances * np.exp(-slack))
    most = binomial.isf(risk, _DRAWS, np.minimum(chances * np.exp(slack), 1))
    excess = np.maximum(fewest - counts, counts - most)
    row, index = worst = np.unravel_index(excess.argmax(), excess.shape)
    reason = f"the chance of index {index} is wrong, on row {row} of the scores"
    shares = float(counts[worst] / _DRAWS), float(chances[worst])
    return Violation(reason, *shares) if excess[worst] > 0 else None


def _score_cases(precision: Precision) -> Iterator[Inputs]:
    ramp = np.linspace(0, -6, 6)
    # The last two overflow and vanish in exp.
    logits = np.array([ramp / 3, ramp[::-1], ramp / 20, ramp / 2 + 800, ramp / 2 - 800])
    for epsilon, sensitivity in ((1.0, 1.0), (0.1, 30.0), (5.0, 0.01)):
        scores = precision.round(logits * 2 * sensitivity / epsilon)
        yield {"scores": scores, "epsilon": epsilon, "sensitivity": sensitivity}


def _chosen(trial: Trial, scores: Array, *claim: float) -> Array:
    """`_DRAWS` choices for each row of scores."""
    rows = np.tile(scores, (_DRAWS, 1))
    chosen = _integers(trial, rows, *claim, shape=(len(rows),))
    if chosen.min() < 0 or chosen.max() >= scores.shape[1]:
        raise Unreadable("returned an index out of range", chosen, f"below {scores.shape[1]}")
    return chosen.reshape(_DRAWS, -1)


@EXPONENTIAL.holds(cases=_score_cases)
def chooses_with_the_stated_chances(
    trial: Trial, scores: Array, epsilon: float, sensitivity: float
) -> None:
    """One smaller ε for all the rows only departs, and so does permute-and-flip."""
    chosen = _chosen(trial, scores, epsilon, sensitivity)
    counts = (chosen[..., None] == np.arange(scores.shape[1])).sum(axis=0)
    logits, softmax = scores * epsilon / (2 * sensitivity), partial(scipy.special.softmax, axis=-1)
    slack = trial.precision.working.error(8) * np.abs(logits).max(axis=1, keepdims=True)
    if not (seen := _miscount(trial, counts, softmax(logits), slack)):
        return
    for law in (softmax, _permute_and_flip):
        laws = law(np.linspace(0, 1, 1001)[:, None, None] * logits)
        best = np.argmax(np.sum(counts * np.log(laws + 1e-300), axis=(1, 2)))
        if not _miscount(trial, counts, laws[best], slack):
            return trial.departures.append(seen)
    raise seen


@EXPONENTIAL.holds()
def is_independent_across_rows_and_calls(trial: Trial) -> None:
    """Two choices between two equal scores agree half of the time."""
    first, second = (_chosen(trial, np.zeros((2, 2)), 1.0, 1.0).T for _ in range(2))
    for what, other in (("rows", first[1]), ("calls", second[0])):
        if seen := _miscount(trial, np.array([[sum(first[0] == other)]]), np.array([[0.5]])):
            raise Violation(
                f"the share of two {what}' choices that agree is wrong", seen.found, 0.5
            )
