"""The inside of a fit, set up so that one step can be timed."""

import math
from collections.abc import Callable

import numpy as np

from benchmarks.datasets import DELTA
from refimpl import NoiseKey
from refimpl.accounting import calibrate_mu
from refimpl.accounting.charges import Payment
from refimpl.algorithms import newton_sanitizer as newton
from refimpl.algorithms import private_descent as auto
from refimpl.algorithms.gradients import noisy_gradients
from refimpl.algorithms.rounding import Frame, round_weights
from refimpl.dispatch import Array, ProcessGroup, backend_of, constant
from refimpl.mechanisms.exact_sum import integer_product
from refimpl.mechanisms.releases import Accountant
from refimpl.training.noise_source import NoiseSource
from refimpl_common.blocks import Blocks
from refimpl_common.rows import BlockRows
from refimpl_common.sources import InMemory
from refimpl_common.stats import dataset_stats
from refimpl_common.threads import Threads

_MOST_STEPS = 200


class Steps:
    """Centred rows and random weights. Use it inside the backend's `full_precision`."""

    def __init__(self, x: Array, y: Array, classes: int) -> None:
        self.threads, source = Threads(), InMemory(x, y, None)
        stats = dataset_stats([source], np.arange(classes), ProcessGroup(), lambda stats: None)
        self.blocks = Blocks(source, len(y), stats, backend_of(x), self.threads)
        self.blocks.room = math.inf
        self.rows, self.count = BlockRows([self.blocks], ProcessGroup()), len(y)
        like = self.rows.like
        centre, spread, _ = auto.release_centre(self.rows, self.accountant(), self.count)
        self.total = self.rows.rounded(Frame(constant(centre, like), auto.INTERCEPT * spread))
        self.w = constant(np.random.default_rng(0).normal(size=(classes, self.rows.width)), like)

    def accountant(self) -> Accountant:
        alone = self.threads, ProcessGroup(), None, self.rows.like, Payment()
        return Accountant(calibrate_mu(1.0, DELTA), NoiseSource(NoiseKey(), *alone))

    def gradient(self) -> dict[str, Callable[[], object]]:
        """A whole step of "auto", noise included, and its two exact products alone."""
        shares, w = [1 / _MOST_STEPS] * _MOST_STEPS, self.w
        noisy = noisy_gradients(
            self.rows, self.total, self.accountant(), auto.MAX_NORM, shares, None
        )
        noisy(w)  # which rounds the rows
        bytes_, rate = round_weights(w, 1.0)[0], constant(0.1, w)
        stored = [
            (rows.q, constant(np.ones((len(w), len(rows.q))), w, bytes_.dtype))
            for rows in self.blocks.rounded(again=True)
        ]

        def products(q: Array, r: Array) -> tuple[Array, Array]:
            return integer_product(bytes_, q.mT), integer_product(r, q)

        return {
            "step": lambda: auto.momentum_step(w, w, noisy(w), rate),
            "bare": lambda: [pair[1] for pair in self.blocks.map(products, stored)],
        }

    def newton(self) -> Array:
        """One step that spends the whole budget."""
        accountant, spread = self.accountant(), newton.spread_of(self.rows.classes)
        orders = accountant.pay("H", spread / 4, 0.1), accountant.pay("g", spread, 0.9)
        ridge = newton.safe_ridge(accountant.scale(spread / 4, 0.1), self.rows.width, self.count)
        return self.w - newton.direction(self.rows, self.total, accountant, self.w, orders, ridge)
