"""Each tuned kernel beside its reference body, on the same backend and one block of a fit."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from unittest.mock import patch

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.datasets import Setup
from benchmarks.measure import heading, milliseconds, race, ratio, row, seconds
from refimpl import PrivacyEncoder
from refimpl.algorithms.rounding import described, round_rows, round_weights
from refimpl.dispatch import KERNELS, Array, backend_of, constant, hand_over, load_backend
from refimpl.removal.solvers.effort import THOROUGH, softmax_sizes
from refimpl.removal.solvers.line_search import softmax_probabilities


def run(setup: Setup) -> None:
    of_a_fit(setup)
    of_the_rest(setup)


def of_a_fit(setup: Setup) -> None:
    data, tuned = setup.datasets[0], load_backend("numpy").kernels
    seen = data.x[:4096], data.x.mean(axis=0), 0.1, None
    rows = described(*round_rows(*seen), np.int32(data.y[:4096]), np.ones(4096, bool))
    w, scale = round_weights(
        np.random.default_rng(0).standard_normal((data.classes, rows.q.shape[1]), np.float32), 1.0
    )
    logits = tuned["integer_product"](w, rows.q.T), rows, scale
    r = tuned["residuals"](*logits, 0.05, None)
    inputs = {
        "round_rows": seen,
        "integer_product": (r, rows.q),
        "residuals": (*logits, 0.05, None),
        "square_norms": (r.T,),
        "pair_products": (rows.q,),
        "person_squares": (r, tuned["pair_products"](rows.q, seats=10)),
        "digits": (r, rows.phases % 128),
        "rescaled": (rows.q, rows.phases, rows.phases),
        "integer_gram": (rows.q, rows.limits > 0),
        "overconfidence": logits,
    }
    heading(
        "A fit's kernels on one thread", ["kernel", "reference, ms", "compiled, ms", "speed-up"]
    )
    for name, given in inputs.items():
        constants = {"seats": 10} if name == "pair_products" else {}
        bodies = {"reference": partial(plainly, KERNELS[name]), "tuned": tuned[name]}
        with threadpool_limits(1):
            times = race(
                {key: partial(body, *given, **constants) for key, body in bodies.items()}, 30
            )
        row([name, *(f"{1000 * np.median(t):.2f}" for t in times.values()), ratio(*times.values())])


def plainly(body: Callable[..., Array], *args: object, **constants: int) -> Array:
    """With the kernels that it calls in their reference form too."""
    with patch.dict(load_backend("numpy").kernels, clear=True):
        return body(*args, **constants)


def of_the_rest(setup: Setup) -> None:
    data, cells = setup.datasets[0], defaultdict(list)
    for backend in map(load_backend, ("torch", "jax")):
        with backend.full_precision():
            inputs = arguments(hand_over(data.x[:4096], backend), data.classes)
            for name in sorted(inputs):
                if name not in backend.kernels:
                    cells[name] += ["", "not tuned"]
                    continue
                bodies = {"reference": KERNELS[name], "tuned": backend.kernels[name]}
                entrants = {key: partial(body, *inputs[name]) for key, body in bodies.items()}
                once = min(seconds(entrants["reference"]) for _ in range(2))
                reference, tuned = race(entrants, int(np.clip(1 / once, 9, 200))).values()
                cells[name].append(f"{milliseconds(reference)} → {milliseconds(tuned)}")
                cells[name].append(ratio(reference, tuned))
    heading(
        "Kernels: reference body → tuned",
        ["kernel", "torch, ms", "speed-up", "JAX, ms", "speed-up"],
    )
    for name, figures in cells.items():
        row([name, *figures])


def arguments(x: Array, classes: int) -> dict[str, tuple[object, ...]]:
    xp, width, rng = backend_of(x).xp, x.shape[1], np.random.default_rng(0)
    w = constant(rng.normal(size=(classes, width)), x)
    rank = softmax_sizes(10_000, width, classes, THOROUGH).coupled
    logits = w @ x.mT
    p = softmax_probabilities(logits)
    directions = constant(rng.normal(size=(classes, rank, width)), x)
    moment, wide = (xp.astype(a, xp.float64) for a in (x.mT @ x, w))
    network = PrivacyEncoder(width, 768, n_layers=2)._uploaded(x, backend_of(x))[1]
    return {
        "encode_rows": (x, network, True),
        "class_coupling": (x, p, directions),
        "class_curvature_products": (x, p, directions),
        "newton_step": (moment, wide, 0.1),
        "symmetric_inverse": (moment + xp.eye(width, dtype=xp.float64),),
        "precondition": (
            *(w, directions, constant(np.eye(classes * rank), x), w[:, :0], directions + 1),
            *(x.mT @ x, w, w[:, :1], 0.1),
        ),
        "softmax_change": (p, logits, 0.01),
        "softmax_curvature": (p, logits),
        "softmax_nudge": (p, logits, 0.01),
        "softmax_probabilities": (logits,),
        "gram": (x, xp.abs(x[:, 0])),
        "clip_examples": ((x,), 0.5, 1, False),
        "square_sums": (x, 1),
        "unit_rows": (x,),
    }
