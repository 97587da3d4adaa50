"""The one way in which a fit releases anything: an exact sum, with Gaussian noise, on account.

An integer sum S is released as S + round(Z), with Z Gaussian. That equals round(S + Z), so it is a
Gaussian release, post-processed.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from array_api_compat import array_namespace

from refimpl.dispatch import Array, compiled, constant
from refimpl.mechanisms.exact_sum import ExactSum
from refimpl.mechanisms.keys import NoiseKey, next_generator
from refimpl.mechanisms.noise import cipher_words, rounded_gaussian

MAX_SCALE = 2.0**50
"""Noise of this scale leaves ample room in an int64."""
# Shares that sum to 1 only up to rounding must still fit in the budget.
_HEADROOM = 1 + 1e-10
_ROOT_HALF = math.sqrt(0.5) * (1 + 2**-50)  # so that a product with it is rounded up


@dataclass(frozen=True)
class Release:
    """One value that left the private rows, with Gaussian noise of `scale` on it."""

    name: str
    sensitivity: float
    """How far one person can move the value, in the L2 norm."""
    scale: float
    share: float
    """The fraction of the fit's μ² that (sensitivity / scale)² takes."""


class Draw(NamedTuple):
    """Rounded noise. A symmetric matrix is released as one triangle, with the entries off the
    diagonal times √2. That vector has the matrix's Frobenius norm.
    """

    shape: tuple[int, ...]
    scale: float
    symmetric: bool = False

    def make(self, generator: np.random.Generator) -> Array:
        """In int64, on the host. One seed gives the same noise however fine a sum's grid is."""

        def spare(count: int) -> Array:
            return np.frombuffer(generator.bytes(8 * count), "<i8")

        gaussian = partial(rounded_gaussian, words=cipher_words(generator), spare=spare)
        if not self.symmetric:
            return gaussian(math.prod(self.shape), self.scale).reshape(self.shape)
        width, noise = self.shape[-1], np.empty(self.shape, np.int64)
        places, above = np.arange(width), width * (width - 1) // 2
        low, high = np.minimum.outer(places, places), np.maximum.outer(places, places)
        entries = np.where(low == high, above + low, high * (high - 1) // 2 + low)
        for matrix in noise.reshape(-1, width, width):
            off = gaussian(above, self.scale * _ROOT_HALF)
            on = gaussian(width, self.scale)
            np.concatenate([off, on]).take(entries, out=matrix, mode="wrap")
        return noise


class Order(NamedTuple):
    """A sum that has been paid for, and the noise that it must get."""

    total: ExactSum
    draw: Draw
    unit: float
    """What 1 in the sum stands for."""


Paid: TypeAlias = Callable[[ExactSum], Order]
"""A release that is on the account, and waits for its sum."""


class Noise:
    """In one process, with nothing recorded."""

    def __init__(self, key: NoiseKey) -> None:
        self.key = key

    def expect(self, draws: Iterable[Draw]) -> None:
        """These come next, if that is of any use."""

    def publish(
        self, name: str, spent: float, orders: Sequence[Order], use: Callable[..., Array]
    ) -> Array:
        """`use(*the noisy sums)`. `spent` is the share of μ² gone, these included."""
        values = []
        for total, draw, unit in orders:
            exact = total.take()
            values.append(in_units(exact + constant(self.draw(draw), exact), unit, total.like))
        return use(*values)

    def draw(self, draw: Draw) -> Array:
        return draw.make(next_generator(self.key))


@compiled
def in_units(noisy: Array, unit: float, like: Array) -> Array:
    """The integers have met the noise before they meet a float."""
    value = array_namespace(noisy).astype(noisy, like.dtype)
    value *= unit
    return value


class Accountant:
    """Hands out Gaussian releases until their μ² reaches the fit's, and refuses more.

    A release's share and sensitivity may depend on earlier releases: the fit as a whole is
    still μ-GDP (Smith and Thakurta, arXiv 2210.17520).
    """

    def __init__(self, mu: float, noise: Noise) -> None:
        self.mu, self._noise = mu, noise
        self.releases: list[Release] = []
        self._unspent = Fraction(mu) ** 2

    @property
    def remaining(self) -> float:
        """The share of μ² that no release has taken."""
        return 1 - math.fsum(release.share for release in self.releases)

    def scale(self, sensitivity: float, share: float) -> float:
        """The noise that such a release would carry."""
        return _HEADROOM * sensitivity / (self.mu * math.sqrt(share))

    def integer_scale(self, bound: float, share: float) -> float:
        """The noise on an exact sum. It is rounded up, so as to cost no more than is recorded."""
        scale = self.scale(bound, share) * (1 + 2**-48)
        if scale > MAX_SCALE:
            raise ValueError(
                "epsilon is too small: its noise would not fit in the fit's integers; "
                "raise epsilon or delta, or take fewer steps"
            )
        return scale

    def release(self, name: str, total: ExactSum, sensitivity: float, share: float) -> Array:
        """The sum with Gaussian noise, at a cost of `share` · μ².

        The noise is scaled to the bound that the sum itself carries. `sensitivity` only says what
        that bound stands for, so a wrong one gives a wrong value, and no leak.
        """
        return self.publish(name, [self.pay(name, sensitivity, share)(total)], lambda value: value)

    def draw_ahead(self, total: ExactSum, shares: Iterable[float]) -> None:
        """The next releases are sums like `total`, which is not taken. Their noise depends on no
        row, so it may be drawn early.
        """
        self._noise.expect([self._draw(total, share) for share in shares])

    def release_in_parts(
        self,
        name: str,
        paid: Sequence[Paid],
        parts: Sequence[range],
        sums_of: Callable[[range], Sequence[ExactSum]],
        use: Callable[..., Array],
        track: Callable[[Iterable[Any]], Iterable[Any]] = iter,
    ) -> Array:
        """As `release`, for sums that are too large to hold: `use(part, *noisy sums)` for each
        part, joined. The parts are disjoint, and each sum carries the bound of all its parts.
        """
        orders = [
            [order(total) for order, total in zip(paid, sums_of(part), strict=True)]
            for part in parts
        ]
        self._noise.expect([order.draw for some in orders for order in some])
        pairs = track(list(zip(parts, orders, strict=True)))
        results = [self.publish(name, some, partial(use, part)) for part, some in pairs]
        return array_namespace(*results).concat(results)

    def pay(self, name: str, sensitivity: float, share: float) -> Paid:
        """Put a release on the account, for one call of `release_in_parts`."""
        scale = self.scale(sensitivity, share)
        cost = (Fraction(sensitivity) / Fraction(scale)) ** 2
        if cost > self._unspent:
            raise RuntimeError(f"releasing the {name} would overspend the fit's budget")
        self._unspent -= cost
        self.releases.append(Release(name, sensitivity, scale, share))
        return lambda total: Order(total, self._draw(total, share), sensitivity / total.bound)

    def publish(self, name: str, orders: Sequence[Order], use: Callable[..., Array]) -> Array:
        """`use(*the noisy sums)`, which is all that a checkpoint need keep of them."""
        return self._noise.publish(name, 1 - self.remaining, orders, use)

    def _draw(self, total: ExactSum, share: float) -> Draw:
        return Draw(total.shape, self.integer_scale(total.bound, share), total.symmetric)


class Rehearsal(Accountant):
    """For a trial run on no rows. There is nothing to hide, so it adds ones in place of noise."""

    def __init__(self, mu: float) -> None:
        super().__init__(mu, Noise(NoiseKey()))

    def publish(self, name: str, orders: Sequence[Order], use: Callable[..., Array]) -> Array:
        return use(*(in_units(total.take() + 1, unit, total.like) for total, _, unit in orders))
