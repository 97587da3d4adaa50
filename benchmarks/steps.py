"""The inside of a fit, set up so that one step can be timed."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

import numpy as np
from refimpl.data.blocks import Blocks
from refimpl.data.exact import integer_product, operand
from refimpl.data.rounding import round_weights
from refimpl.data.rows import Rows
from refimpl.data.sources import InMemory
from refimpl.data.stats import dataset_stats
from refimpl.training.accountant import Accountant
from refimpl.training.centring import centre_rows
from refimpl.training.gradient import noisy_gradients
from refimpl.training.methods import auto

from benchmarks.datasets import DELTA
from refimpl import NoiseKey
from refimpl.accounting import calibrate_mu
from refimpl.dispatch import Array, Backend, ProcessGroup
from refimpl.training.noise_source import NoiseSource

_MOST_STEPS = 200


def new_accountant(like: Array) -> Accountant:
    return Accountant(calibrate_mu(1.0, DELTA), NoiseSource(NoiseKey(), ProcessGroup(), None, like))


def centred_rows(x: Array, y: Array, classes: int, backend: Backend) -> tuple[Rows, Blocks]:
    with backend.full_precision():
        source = InMemory(x, y, None)
        stats = dataset_stats([source], np.arange(classes), ProcessGroup(), lambda width: None)
        blocks = Blocks(source, len(y), stats, backend, None)
        blocks.room = math.inf
        rows = Rows([blocks], classes)
        centre_rows(rows, new_accountant(blocks.like))
    return rows, blocks


def random_weights(rows: Rows) -> Array:
    return rows.constant(np.random.default_rng(0).normal(size=(rows.num_classes, rows.width)))


@contextmanager
def gradient_step(rows: Rows, blocks: Blocks) -> Iterator[dict[str, Callable[[], object]]]:
    """A whole step of "auto", noise included, and its two exact products alone."""
    w = random_weights(rows)
    noise_source = NoiseSource(NoiseKey(), ProcessGroup(), None, blocks.like)
    shares = [1 / _MOST_STEPS] * _MOST_STEPS
    noisy_gradient = noisy_gradients(rows, Accountant(1.0, noise_source), auto.MAX_NORM, shares)
    bytes_, _ = round_weights(w, 1.0)
    stored = [block.q for _, block in blocks.rounded(keep=True)]
    residuals = {n: operand(rows.constant(np.ones((len(w), n)))) for n in set(map(len, stored))}

    def products(w: Array, q: Array, r: Array) -> tuple[Array, Array]:
        q = operand(q)
        return integer_product(q, w.mT), integer_product(r, q)

    def bare() -> object:
        for q in stored:
            result = products(bytes_, q, residuals[len(q)])
        return result

    with closing(noise_source.draws):
        yield {"step": lambda: auto.momentum_step(w, w, noisy_gradient(w), 0.1), "bare": bare}
