"""`PrivateRegressor`: one noisy Gram matrix, rounds of clipped errors, and a monotone link."""

import math
from typing import NamedTuple

import numpy as np
from array_api_compat import array_namespace

from refimpl.algorithms.private_descent import (
    Options,
    Spectrum,
    release_centre,
    release_spectrum,
    signal_of,
    whitens,
)
from refimpl.algorithms.rounding import Link, Units
from refimpl.algorithms.rows import InUnits, Rows, RowSums, refuse_huge_noise
from refimpl.dispatch import Array, to_host
from refimpl.linear.algebra import product
from refimpl.mechanisms.releases import Accountant

# fmt: off
LEAST_SHARE  = 0.001
COUNT_SHARE  = 0.01
GRAM_SHARE   = 0.2
LINK_SHARES  = 0.05, 0.15

INTERCEPT    = 0.3
REACH        = 1.5
OCTAVES      = 32
STANDS_OUT   = 4.0
EXPLAINED    = 0.5
MOMENTUM     = 0.85
DAMPING      = 0.35
HIDDEN       = 0.25
CLIPPED      = 3.0
MOST_CLIPPED = 0.4
LEAST_SLOPE  = 0.25
SPAN         = 3.0
ROUNDS       = 24
STAGES       = 4
GRAM_FROM=15
STAGE_FROM=2
RATE=2
LAST=2
FLOOR=.5
TILTS=(0,.5,1)
FINAL=.5
# fmt: on


class Regression(NamedTuple):
    """On the host, in float64. It predicts `np.interp(x @ coef + intercept, *link)`."""

    coef: Array
    intercept: Array
    link: Array


class Sizes(NamedTuple):
    """Noisy counts of people, by the power of two of their error."""

    counts: Array
    noise: float

    def passed_by(self, people: float) -> float:
        people = max(people, min(2 * self.noise, self.counts.sum() / 8))
        above = np.cumsum(self.counts[::-1]) + 1e-9 * np.arange(OCTAVES)
        return float(2 ** np.interp(people, [0, *above], OCTAVES / 2 - np.arange(OCTAVES + 1)))

    def mean_square(self, clip: float) -> float:
        sizes = np.minimum(2 ** (np.arange(OCTAVES) - OCTAVES / 2 + 0.5), clip)
        return float(np.average(sizes**2, weights=self.counts))


def fit(rows: Rows, accountant: Accountant, options: Options) -> Regression:
    refuse_huge_noise(rows, accountant, LEAST_SHARE / 10)
    count = float(accountant.release("count", rows.count(), 1.0, COUNT_SHARE))
    people = max(count, accountant.scale(1.0, COUNT_SHARE), 1.0)
    units = Units(release_radius(rows, accountant, people), *release_target(rows, accountant, people))
    rows = InUnits(rows, units)

    sums, spread = release_centre(rows, accountant, people)
    share = share_for(accountant, people / 50, 0.02)
    length = float(accountant.release("length", sums.distances(1.5 * spread), 1.5 * spread, share))
    length = min(max(length / people, spread / 8), 1.5 * spread)
    sums = RowSums(rows, sums.centre, INTERCEPT * length)

    signal = signal_of(people, 1, rows.width, accountant.mu)
    spectrum = None
    if signal > GRAM_FROM:
        values, vectors, edge = release_spectrum(rows, sums, accountant, people, GRAM_SHARE)
        spectrum = Spectrum(values, to_host(vectors).astype(np.float64), edge)
    solver = Solver(sums, accountant, people, length, spectrum, rows.width)

    stages = int(np.clip(math.log(max(signal, 1) / rows.width**.5 / STAGE_FROM, 3), 1, STAGES))
    rounds = int(np.clip(math.sqrt(signal) * RATE, 1, ROUNDS / stages**.5))
    knots = 1 + 2 * int(np.clip(math.sqrt(people * accountant.mu) / 10, 1, 8))
    link_share = float(np.clip(30 / (people * accountant.mu), *LINK_SHARES))
    for stage in options.track(range(stages)):
        share = accountant.remaining * (1 if stage == stages - 1 else 1 / (stages - stage + LAST))
        solver.descend(rounds, share * (1 - link_share), stages > 1)
        solver.relink(knots, share * link_share, stages > 1, stage == stages - 1)

    w, link = solver.w * units.scale, solver.link
    knots, values = link.knots, link.values
    far = 100
    knots = np.r_[knots[0] - far * link.gap, knots, knots[-1] + far * link.gap]
    values = np.r_[values[0] - far * (values[1] - values[0]), values, values[-1] + far * (values[-1] - values[-2])]
    intercept = w[-1] * sums.feature - np.sum(w[:-1] * sums.centre)
    table = np.stack([knots * units.scale, values * units.scale + units.origin])
    return Regression(w[:-1] / units.radius, np.asarray(intercept), table)


def share_for(accountant: Accountant, noise: float, most: float) -> float:
    return float(np.clip(accountant.scale(1.0, 1.0) ** 2 / noise**2, LEAST_SHARE, most))


def standing_out(counts: Array, noise: float) -> Array:
    kept = counts > STANDS_OUT * noise
    for i in range(1, len(counts)):
        kept[i] |= kept[i - 1] and counts[i] > noise
    return np.where(kept, counts, 0.0)


def release_radius(rows: Rows, accountant: Accountant, people: float) -> float:
    def cells(x: Array, y: Array) -> Array:
        xp = array_namespace(x)
        peaks = np.float64(to_host(xp.maximum(xp.max(x, axis=1), -xp.min(x, axis=1))))
        return np.frexp(np.clip(peaks, 2.0**-64, 2.0**63))[1] + 63

    share = share_for(accountant, people / 100, 0.05)
    counts = accountant.release("row sizes", rows.histogram(cells, 128), 1.0, share)
    kept = standing_out(counts, accountant.scale(1.0, share))
    top = np.searchsorted(np.cumsum(kept), 0.995 * kept.sum()) if kept.any() else counts.argmax()
    return 2.0 ** (int(top) - 63 + math.ceil(math.log2(rows.width) / 2))


def release_target(rows: Rows, accountant: Accountant, people: float) -> tuple[float, float]:
    raise NotImplementedError


class Solver:
    def __init__(self, sums, accountant, people, length, spectrum, width):
        self.sums, self.accountant, self.people, self.length = sums, accountant, people, length
        self.spectrum = spectrum or Spectrum(np.full(width, people / width), None, people * 0.6)
        self.w, self.link = np.zeros(width), Link(-1.0, 2.0, np.array([-1.0, 1.0]), np.ones(2))
        self.sizes = Sizes(np.eye(OCTAVES)[OCTAVES // 2 - 1 : OCTAVES // 2 + 1].sum(axis=0) * people / 2, people)
        self.measure(self.link, share_for(accountant, people / 300, 0.04))
        self.variance = self.sizes.mean_square(self.sizes.passed_by(people / 200 + 3))
        self.is_fresh = True

    def measure(self, link, share):
        exact = self.sums.error_sizes(self.w, link, OCTAVES)
        counts = self.accountant.release("error sizes", exact, 1.0, share)
        if (kept := standing_out(counts, self.accountant.scale(1.0, share))).any():
            self.sizes = Sizes(kept, self.accountant.scale(1.0, share))

    def turn(self, v, back=False):
        vectors = self.spectrum.vectors
        return v if vectors is None else product(v[None, :], vectors.T if back else vectors)[0]

    def descend(self, rounds, share, measures):
        accountant, (values, _, edge), people = self.accountant, self.spectrum, self.people
        if not self.is_fresh:
            self.measure(self.link, own := min(share_for(accountant, people / 300, 0.04), share / 10))
            share -= own
        self.is_fresh = False
        noise = accountant.scale(1.0, share)
        prior = EXPLAINED * self.variance
        seen = values + min(HIDDEN * edge, people / len(values))

        def ridge_at(clip):
            return (self.sizes.mean_square(clip) + (clip * noise) ** 2 / seen) / prior

        ridge = ridge_at(self.sizes.passed_by(people / 10))
        harm = noise * math.sqrt(np.sum(values / (values + ridge) ** 2) / people)
        clipped = min(CLIPPED * harm * people + 5, MOST_CLIPPED * people)
        rms = math.sqrt(self.sizes.mean_square(self.sizes.passed_by(people / 200 + 3)))
        clip, inside = max(self.sizes.passed_by(clipped), FLOOR * rms), 1 - clipped / people
        ridge = ridge_at(clip) / inside
        z = self.turn(self.w * self.length)
        momentum = np.minimum((1 - np.sqrt((values + ridge) / (values + ridge + DAMPING * edge))) ** 2, MOMENTUM)
        step, zs, gs = np.zeros_like(z), [], []
        for _ in range(rounds):
            w = self.turn(z, True) / self.length
            exact = self.sums.error_gradient(w, self.link, clip, REACH * self.length)
            g = self.turn(accountant.release("gradient", exact, clip, share / rounds))
            zs.append(z); gs.append(g)
            step = momentum * step + (g - ridge * z) / (values + ridge + DAMPING * edge)
            z = z + step
        weights = np.minimum(np.arange(1, rounds + 1), rounds / 3) ** 2
        z, g = np.average(zs, 0, weights), np.average(gs, 0, weights) / inside
        own = ((clip * noise) ** 2 + self.sizes.mean_square(clip) * seen) / inside**2
        b = g + seen * z
        priors = []
        for tilt in TILTS:
            shape = seen**-tilt
            shape *= self.variance * people / np.sum(shape * seen)
            priors += [shape * part for part in 2.0 ** -np.arange(10)]
        priors = np.array(priors)
        total = priors * seen**2 + own
        evidence = -np.sum(b**2 / total + np.log(total), axis=1) / 2
        ridges = own / seen / priors
        fits = z + (g - ridges * z) / (values + ridges + FINAL * edge)
        self.z = np.average(fits, 0, np.exp(evidence - evidence.max()))
        self.w = self.turn(self.z, True) / self.length

    def relink(self, count, share, measures, is_last):
        accountant, people = self.accountant, self.people
        deviation = math.sqrt(np.sum(self.z**2 * self.spectrum.values) / people) + 1e-12
        places = np.linspace(-1, 1, count) * min(SPAN, 1 + count / 4)
        middle = self.w[-1] * self.sums.feature
        knots, old = middle + places * deviation, self.link
        at = np.clip((knots - old.first) // old.gap, 0, len(old.values) - 2).astype(int)
        values = old.values[at] + (knots - old.knots[at]) * np.diff(old.values)[at] / old.gap
        link = Link(float(knots[0]), float(knots[1] - knots[0]), values, np.ones(count))
        if measures:
            self.measure(link, share / 5)
            share -= share / 5
        near = accountant.release("near knots", self.sums.near_knots(self.w, link), 1.0, share / 4)
        noise = accountant.scale(1.0, share * 3 / 4)
        clip = self.sizes.passed_by(min(noise * math.sqrt(count) + 5, MOST_CLIPPED * people))
        exact = self.sums.near_knots(self.w, link, clip)
        errors = accountant.release("errors near knots", exact, clip, share * 3 / 4)
        values = smoothed(places, values, near, accountant.scale(1.0, share / 4), errors, noise * clip, self.sizes.mean_square(clip), self.variance, people)
        slopes = np.diff(values) / link.gap
        near = np.maximum(near, 1e-9)
        mean = max(np.average(slopes, weights=near[1:] + near[:-1]), 0.1)
        slopes = np.maximum(np.append(slopes, slopes[-1]) / mean, LEAST_SLOPE)
        self.w, self.link = self.w * mean, Link(link.first * mean, link.gap * mean, values, slopes)


def smoothed(places, values, near, near_noise, errors, noise, square, variance, people):
    bell = np.exp(-(places**2) / 2)
    bell *= people / bell.sum()
    near = np.maximum(near + (bell - near) * near_noise**2 / (near_noise**2 + (bell / 2 + people / 100) ** 2), near_noise)
    between = np.minimum(near[1:], near[:-1]) / 6
    gram = np.diag(near - np.r_[0, between] - np.r_[between, 0]) + np.diag(between, 1) + np.diag(between, -1)
    seen, own = errors, np.diag(noise**2 + square * near * 2 / 3)
    inner = places[1:-1]
    bends = np.maximum((places[:, None] - inner) * np.where(inner < 0, -1, 1), 0) * math.sqrt(places[1] - places[0])
    fits, evidence = [], []
    size = min((values[-1] - values[0]) / (2 * places[-1]), 2 * square**.5)
    for slope, bend in [(s, b) for s in (0.1, 0.3, 1.0) for b in (0, 0.1, 0.3, 1)]:
        prior = variance + size**2 * (slope**2 * np.outer(places, places) + bend**2 * bends @ bends.T)
        spread = gram @ prior @ gram + own
        weights = np.linalg.solve(spread, seen)
        fits.append(prior @ gram @ weights)
        evidence.append(-(seen @ weights + np.linalg.slogdet(spread)[1]) / 2)
    values = values + np.average(fits, axis=0, weights=np.exp(evidence - np.max(evidence)))
    half = len(values) // 2
    return np.r_[np.minimum.accumulate(values[half::-1])[:0:-1], np.maximum.accumulate(values[half:])]
