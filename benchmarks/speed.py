"""A whole fit, a gradient step and a Newton step, each as a ratio to its peer."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from refimpl.data.rows import Rows
from refimpl.training.methods.newton import negative_weight, newton_direction
from refimpl.training.ridge import safe_ridge

from benchmarks import peers, steps
from benchmarks.datasets import Setup
from benchmarks.measure import heading, milliseconds, race, ratio, row, seconds
from refimpl import PrivateClassifier
from refimpl.dispatch import BACKEND_NAMES, Array, load_backend


def whole_fit(setup: Setup) -> None:
    data = setup.datasets[0]

    def fit(**settings: object) -> Array:
        return PrivateClassifier(classes=range(data.classes), **settings).fit(data.x, data.y).coef_

    ours = {name: partial(fit, backend=name) for name in BACKEND_NAMES}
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
        row([name, milliseconds(times[name]), milliseconds(first[name]), *speed_ups])


def gradient_step(setup: Setup) -> None:
    data = setup.datasets[0]
    heading(
        "A step, with its noise and update, beside its two bare exact products",
        ["backend", "products, ms", "step, ms", "ratio"],
    )
    for backend in map(load_backend, BACKEND_NAMES):
        rows, blocks = steps.centred_rows(data.x, data.y, data.classes, backend)
        with backend.full_precision(), steps.gradient_step(rows, blocks) as entrants:
            step, bare = race(entrants, rounds=100).values()
        row([backend.name, milliseconds(bare), milliseconds(step), ratio(step, bare)])


def newton_step(setup: Setup) -> None:
    data = setup.datasets[0]
    start = jax.random.normal(jax.random.key(0), (data.classes, data.x.shape[1]), jnp.float32)

    def ours(name: str, rows: Rows, w: Array) -> Array:
        accountant = steps.new_accountant(w)
        sanitizer = accountant.sanitizer(1, data.classes, negative_weight(data.classes), 0.1, 0.9)
        ridge = safe_ridge(sanitizer.sigmas[0] / 4, rows.width, len(data.x))
        with load_backend(name).full_precision():
            return w - newton_direction(rows, accountant, w, sanitizer, ridge)

    plain = partial(peers.plain_newton_step, data, start, 1.0)
    entrants = {
        "plain JAX, a call a class": plain,
        "plain JAX, vmap": partial(plain, vectorised=True),
    }
    for name in BACKEND_NAMES:
        rows, _ = steps.centred_rows(data.x, data.y, data.classes, load_backend(name))
        entrants[name] = partial(ours, name, rows, steps.random_weights(rows))
    times = race(entrants, rounds=5)
    looped, vectorised, *_ = times.values()
    heading("A Newton step", ["code", "ms", "faster than a call a class", "faster than vmap"])
    for name, t in times.items():
        row([name, milliseconds(t), ratio(looped, t), ratio(vectorised, t)])
