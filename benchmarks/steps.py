"""The inside of a fit, set up so that one step can be timed."""

import math
from collections.abc import Callable

import numpy as np

from benchmarks.datasets import DELTA
from refimpl import NoiseKey
from refimpl.algorithms import newton_sanitizer as newton
from refimpl.algorithms import private_descent as auto
from refimpl.algorithms.rounding import round_weights
from refimpl.algorithms.rows import RowSums
from refimpl.dispatch import Array, ProcessGroup, backend_of, constant
from refimpl.inputs.batches import Batch
from refimpl.mechanisms.exact_sum import integer_product
from refimpl.mechanisms.releases import Accountant
from refimpl.training.delta import Target
from refimpl.training.noise_source import NoiseSource, arrange_payment
from refimpl_common.blocks import Blocks
from refimpl_common.rows import BlockRows
from refimpl_common.sources import open_sources
from refimpl_common.survey import take_survey
from refimpl_common.threads import Threads

_MOST_STEPS = 200


class Steps:
    """Centred rows and random weights. Use it inside the backend's `full_precision`."""

    def __init__(self, x: Array, y: Array, classes: int) -> None:
        self.threads, alone = Threads(), ProcessGroup()
        sources = open_sources(Batch(x, y), alone, lambda: None, unit=None, keep_sparse=False)
        survey = take_survey(sources, np.arange(classes), alone, lambda survey: None)
        self.blocks = Blocks(sources[0], len(y), survey, backend_of(x), self.threads)
        self.blocks.room = math.inf
        self.rows, self.count = BlockRows([self.blocks], ProcessGroup()), len(y)
        like = self.rows.like
        sums, spread = auto.release_centre(self.rows, self.accountant(), self.count)
        self.sums = RowSums(self.rows, sums.centre, auto.INTERCEPT * spread)
        self.w = constant(np.random.default_rng(0).normal(size=(classes, self.rows.width)), like)

    def accountant(self) -> Accountant:
        target = Target(1.0, DELTA, False)
        free = arrange_payment(None, "fit", target, None, None, ProcessGroup())
        return Accountant(target.mu, NoiseSource(NoiseKey(), free, self.threads))

    def gradient(self) -> dict[str, Callable[[], object]]:
        """A whole step of "auto", noise included, and its two exact products alone."""
        accountant, share, w = self.accountant(), 1 / _MOST_STEPS, self.w
        accountant.draw_ahead(self.sums.gradient(w, auto.MAX_NORM, None), [share] * _MOST_STEPS)

        def noisy(w: Array) -> Array:
            exact = self.sums.gradient(w, auto.MAX_NORM, None)
            return accountant.release("gradient", exact, auto.MAX_NORM, share)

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
        plan = auto.Plan(auto.Options(steps=1), self.count, 0.0, 1.0, self.sums, None, 1.0)
        return newton.descend(self.rows, self.accountant(), plan).w
