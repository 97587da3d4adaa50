"""A whole fit, a gradient step and a Newton step, each as a ratio to its peer."""

import os
import subprocess
import sys
import tempfile
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import peers
from benchmarks.datasets import Setup
from benchmarks.measure import heading, milliseconds, race, ratio, row, seconds
from benchmarks.steps import Steps
from refimpl import PrivateClassifier
from refimpl.dispatch import BACKEND_NAMES, Array, hand_over, load_backend

_TIMED = """
import time, numpy as np
from refimpl import PrivateClassifier
x, y = np.random.default_rng(0).normal(size=(200, 20)), np.arange(200) % 2
start = time.perf_counter()
{}
print(f"{{time.perf_counter() - start:.1f}}")
"""
_FIRST_FITS = {
    "default": "PrivateClassifier(classes=[0, 1]).fit(np.float32(x), y)",
    "float64, whitened, groups": "PrivateClassifier(50, classes=[0, 1]).fit(x, y, range(200))",
}


def whole_fit(setup: Setup) -> None:
    data = setup.datasets[0]

    def fit(x: Array) -> Array:
        return PrivateClassifier(classes=range(data.classes)).fit(x, data.y).coef_

    ours = {name: partial(fit, hand_over(data.x, load_backend(name))) for name in BACKEND_NAMES}
    first = {name: seconds(entrant) for name, entrant in ours.items()}
    times = race({"ghost": partial(peers.opacus, data, 1.0), **ours}, rounds=15)
    per_row = np.array(seconds(partial(peers.opacus, data, 1.0, ghost=False)))
    heading(
        "A whole default fit at ε = 1",
        ["trainer", "ms", "first call, ms", "faster than ghost clipping", "faster than per-row"],
    )
    row(["Opacus, ghost clipping, 20 steps", milliseconds(times["ghost"]), "", "", ""])
    row(["Opacus, per-row gradients, 20 steps", milliseconds(per_row), "", "", ""])
    for name in ours:
        speed_ups = ratio(times["ghost"], times[name]), ratio(per_row, times[name])
        row(
            [
                f"refimpl, from {name} arrays",
                milliseconds(times[name]),
                milliseconds(first[name]),
                *speed_ups,
            ]
        )


def gradient_step(setup: Setup) -> None:
    data = setup.datasets[0]
    heading(
        "A step, with its noise and update, beside its two bare exact products",
        ["products, ms", "step, ms", "ratio"],
    )
    step, bare = race(Steps(data.x, data.y, data.classes).gradient(), rounds=100).values()
    row([milliseconds(bare), milliseconds(step), ratio(step, bare)])


def newton_step(setup: Setup) -> None:
    data = setup.datasets[0]
    start = jax.random.normal(jax.random.key(0), (data.classes, data.x.shape[1]), jnp.float32)

    plain = partial(peers.plain_newton_step, data, start, 1.0)
    entrants = {
        "plain JAX, a call a class": plain,
        "plain JAX, vmap": partial(plain, vectorised=True),
        "refimpl": Steps(data.x, data.y, data.classes).newton,
    }
    times = race(entrants, rounds=5)
    looped, vectorised, *_ = times.values()
    heading("A Newton step", ["code", "ms", "faster than a call a class", "faster than vmap"])
    for name, t in times.items():
        row([name, milliseconds(t), ratio(looped, t), ratio(vectorised, t)])


def compiling(setup: Setup) -> None:
    """A small fit in a new process: with an empty cache, and then with what that left."""
    heading("A process's first fit", ["fit", "after an install, s", "later, s"])
    for name, script in _FIRST_FITS.items():
        with tempfile.TemporaryDirectory() as cache:
            command, env = (
                [sys.executable, "-c", _TIMED.format(script)],
                os.environ | {"NUMBA_CACHE_DIR": cache},
            )
            row(
                [
                    name,
                    *(
                        subprocess.check_output(command, env=env, text=True).strip()
                        for _ in range(2)
                    ),
                ]
            )
