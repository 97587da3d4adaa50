"""Each tuned kernel beside its reference body, on the same backend and one block of a fit."""

from collections import defaultdict
from functools import partial

import numpy as np
from refimpl.data.blocks import Blocks
from refimpl.data.rounding import round_weights
from refimpl.data.rows import Rows
from refimpl.training.methods.least_squares import class_grams

from benchmarks.datasets import Setup
from benchmarks.measure import heading, milliseconds, race, ratio, row, seconds
from benchmarks.steps import centred_rows, random_weights
from refimpl import PrivacyEncoder
from refimpl.dispatch import KERNELS, backend_of, load_backend
from refimpl.removal.solvers.effort import THOROUGH, softmax_sizes
from refimpl.removal.solvers.line_search import softmax_probabilities


def run(setup: Setup) -> None:
    data, cells = setup.datasets[0], defaultdict(list)
    for backend in map(load_backend, ("torch", "jax")):
        with backend.full_precision():
            inputs = arguments(*centred_rows(data.x, data.y, data.classes, backend))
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


def arguments(rows: Rows, blocks: Blocks) -> dict[str, tuple[object, ...]]:
    """The kernels of exact sums that are left out are timed as a step."""
    block, w = next(blocks.floats()), random_weights(rows)
    x, (_, rounded) = block.x, next(blocks.rounded(keep=False))
    first, count = next(rows.class_ranges())
    xp, rank = rows.xp, softmax_sizes(10_000, w.shape[1], len(w), THOROUGH).coupled
    logits = w @ x.mT
    p = softmax_probabilities(logits)
    directions = rows.constant(np.random.default_rng(0).normal(size=(len(w), rank, rows.width)))
    moment, wide = (xp.astype(a, xp.float64) for a in (x.mT @ x, w))
    network = PrivacyEncoder(rows.width, 768, n_layers=2)._network(x, backend_of(x))
    return {
        "encode_rows": (x, network, True),
        "class_coupling": (x, p, directions),
        "class_curvature_products": (x, p, directions),
        "newton_step": (moment, wide, 0.1),
        "symmetric_inverse": (moment + xp.eye(rows.width, dtype=xp.float64),),
        "precondition": (
            *(w, directions, rows.constant(np.eye(len(w) * rank)), w[:, :0], directions + 1),
            *(x.mT @ x, w, w[:, :1], 0.1),
        ),
        "softmax_change": (p, logits, 0.01),
        "softmax_curvature": (p, logits),
        "softmax_nudge": (p, logits, 0.01),
        "softmax_probabilities": (logits,),
        "class_grams": (*block, first, count),
        "clipped_gradient_sum": (rounded, *round_weights(w, 1.0), 0.05),
        "softmax_residuals": (rounded, *round_weights(w, 1.0), 0.5),
        "integer_gram": (rounded.q,),
        "gram": block,
        "logistic_hessians": (*block, w[:count], first, 0.02),
        "clip_examples": ((x,), 0.5, 1, False),
        "square_sums": (x, 1),
        "solve_ridge": (class_grams(*block, first, count), w[:count], 100.0),
        "unit_rows": (x,),
    }
