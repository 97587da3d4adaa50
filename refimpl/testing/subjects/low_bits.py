"""Float noise whose last bits give the input away (Mironov 2012; Jin et al. 2022).

A sum x + z that nearly cancels is exact, so it has no finer bits than x or z had. The same result
from an input of 0 has all of its bits. So some outputs rule an input out, however large the noise.

The inputs are within a quarter of the scale, which in real numbers Gaussian noise hides with ε < 1
at δ = 1e-5, and Laplace noise better. `audit` bounds ε from each output's lowest set bit alone.
"""

from functools import partial

import numpy as np

from refimpl.dispatch import Array
from refimpl.testing.steps.auditing import audit
from refimpl.testing.trial import Subject, Trial, Violation, table

_RUNS, _FALSE_ALARM = 60_000, 1e-9
_PAIRS = (4.0, 0.0, 1.0), (4e3, 1e3, 1.9e3), (3e-3, 0.0, 7e-4)
FIRST_PAIR, _CASES = (table("scale first second", *rows) for rows in (_PAIRS[:1], _PAIRS))


def _lowest_bits(values: Array) -> Array:
    """The exponent of each value's lowest set bit."""
    fractions, exponents = np.frexp(values)
    whole = np.int64(np.ldexp(fractions, 53))
    return exponents - 54 + np.frexp(whole & -whole)[1]


def _audited(trial: Trial, scores: Array) -> float:
    """A lower bound on ε, from a line of scores for each input."""
    trial.false_alarm_rate += _FALSE_ALARM

    def draws(scores: list[Array], size: int) -> Array:
        taken, scores[0] = np.split(scores[0], [size])
        return taken

    sides = ([np.float64(side)] for side in scores)
    return audit(draws, *sides, runs=_RUNS, confidence=1 - _FALSE_ALARM, draws="many").epsilon


def low_bits_hide_the_input(
    trial: Trial, scale: float, first: float, second: float, alone: bool = False
) -> None:
    """Too little noise shows in every bit. Unless this property runs `alone`, others report it."""
    inputs = (np.full(_RUNS, x) for x in trial.precision.round([first, second]))
    outputs = np.stack([trial.output(x, scale, shape=x.shape) for x in inputs])
    high_bits = np.floor((outputs - (first + second) / 2) / scale)
    if (epsilon := _audited(trial, high_bits)) > 1:
        if alone:
            raise Violation("too little noise: the outputs' size gives a larger ε", epsilon, 1.0)
    elif (epsilon := _audited(trial, _lowest_bits(outputs))) > 1:
        raise Violation(
            "whoever reads an output's last bits gets a larger ε. That comes from adding floats, "
            "not from too little noise; round to a grid, as refimpl.noisy does",
            epsilon,
            1.0,
        )


LOW_BITS = Subject(finds="last bits that rule an input out once in 100 draws (not a wrong scale)")
LOW_BITS.holds(cases=_CASES, name=low_bits_hide_the_input.__name__)(
    partial(low_bits_hide_the_input, alone=True)
)
