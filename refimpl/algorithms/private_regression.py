"""`PrivateRegressor`: one noisy Gram matrix, rounds of clipped errors, and a rising link.

The rounds are those of boosted AdaSSP (Tang et al., arXiv 2303.03451). The rest is refimpl's own,
so this file is its definition. The fit is μ-GDP for adding or removing one person. The width, μ and
the attributes of `Rows` are public. Every choice depends on those and on earlier releases alone.

A row is seen as v = [row/max(‖row‖, radius) − centre, feature], and x = v/‖v‖. Its target, less the
noisy median and over the noisy spread, is y. The model predicts u(w·v), where the link u is
straight between knots. A row's error is e = y − u(w·v). A fit is this list of releases:

| release           | a row adds                                 | sensitivity | made              |
|-------------------|--------------------------------------------|-------------|-------------------|
| count             | 1                                          | 1           | once              |
| row sizes         | 1 to the power of two of its largest entry | 1           | for vectors       |
| mean              | v, clipped to a radius                     | the radius  | 1 to 3 times      |
| spread            | min(‖v‖, radius)                           | the radius  | after each mean   |
| target sizes      | 1 to the bin of its target                 | 1           | once              |
| target quantiles  | the same, in finer bins                    | 1           | up to 7 times     |
| largest targets   | 1 to the power of four of its target       | 1           | once              |
| Gram matrix       | x xᵀ                                       | 1           | strong signal     |
| error sizes       | 1 to the power of two of e                 | 1           | to set the clips  |
| gradient          | x · e, with e clipped                      | the clip    | in each round     |
| near knots        | 1, shared by the two knots round w·v       | 1           | 1 or 2 a stage    |
| errors near knots | e, clipped and shared likewise             | the clip    | after each stage  |

A person adds their rows' mean. `release_centre` makes the mean and the spread, `release_spectrum`
the Gram matrix, and `release_distributions` the target's sizes and quantiles.

Only `accountant.release(name, sum, sensitivity, share)` can read a sum. It adds Gaussian noise of
scale sensitivity/(μ√share), and refuses if the shares of μ² would pass 1. The last release takes
what is left. The sums are `rows.count`, `rows.histogram` and the methods of `RowSums`. Each adds
integers exactly, and drops a term that passes its bound. `private_descent.py` has the details.

Departures from the paper, which is given its bounds and tunes its clips:

- A clip is put where its noise and its bias balance, from a noisy histogram of the errors.
- The rounds come in stages. After each, the link is fitted to the errors' means under a wide clip.
  That bends the model where the target is skewed, and undoes the bias of the rounds' narrow clip.
- The weights and the link are posterior means, over a few priors that the releases weigh. So
  without evidence the model is a constant.
- An earlier model whose errors are smaller than a constant's is where the rounds begin, and is the
  priors' mean. Its strength (see `earlier_model.py`) says how firm they are, as far as its R² bears
  that out. The evidence can still choose a loose one, and so follows a target that has drifted.
"""

import math
from typing import NamedTuple

import numpy as np

from refimpl.algorithms.earlier_model import Earlier
from refimpl.algorithms.private_descent import (
    Options,
    Spectrum,
    release_centre,
    release_spectrum,
    signal_of,
    whitens,
)
from refimpl.algorithms.quantiles import Distribution, release_distributions
from refimpl.algorithms.rounding import Link, Units
from refimpl.algorithms.rows import InUnits, Rows, RowSums, refuse_huge_noise
from refimpl.dispatch import Array, to_host
from refimpl.inputs.sparse import peaks
from refimpl.linear.algebra import product, solve_psd
from refimpl.mechanisms.releases import Accountant

# fmt: off
LEAST_SHARE  = 0.001
COUNT_SHARE  = 0.01
GRAM_SHARE   = 0.25         # of what is left
LINK_SHARES  = 0.08, 0.15   # of a stage: the least and the most
TABLE_RADIUS = 1.125        # no row of an `Encoding` is longer
LEARNABLE    = 4.0          # the signal below which only a constant is fitted

INTERCEPT    = 0.3          # the constant feature, relative to a typical centred row
OCTAVES      = 48           # of the errors' sizes, round the target's spread
STANDS_OUT   = 6.0          # noise scales, for a count among many: a false one makes a wild model
CONFIRMED    = 3.5          # and for a count that an earlier release has picked
CLIPPED      = 3.0, 0.4     # of the people: times the noise in a score over the clip, and at most
LEAST_CLIP   = 0.5          # of the errors' root mean square, and more with more stages

STAGES       = 3            # at most, as are the next three
ROUNDS       = 24           # of one stage, and fewer in each of several
MOMENTUM     = 0.85
KNOTS        = 9            # over three deviations of the score either way
EXPLAINED    = 0.5          # of the target's variance: the prior during the rounds
DAMPING      = 0.35         # of the Gram matrix's noise edge, which keeps the rounds stable
NOISY        = 1 / 3        # of the target's variance: with more left over, it is mostly noise
NOISY_LINK   = 0.25         # the link's part of a stage then, since its clip stays wide
BETTER       = 0.9          # of the straight start's squared error, for the bent one to win
FAR          = 64           # gaps between knots: the link goes straight on so far, and is then flat
USEFUL       = 0.05         # the R² from which an earlier model is kept
WORTH        = 2.0          # times this fit's strength: what an earlier model's R² of 1/2 bears out
# fmt: on


class Regression(NamedTuple):
    """On the host, in float64. It predicts `np.interp(x @ coef + intercept, *link)`."""

    coef: Array
    intercept: Array
    link: Array
    strength: Array
    """For a later fit, as in a classifier's `Head`. The `scale` is the rows' radius."""
    scale: float
    odds: Array = np.zeros(1)
    shift: Array = np.zeros(1)


class Sizes(NamedTuple):
    """Noisy counts of people, by the power of two of their error."""

    counts: Array
    noise: float

    def passed_by(self, people: float) -> float:
        """The size that so many errors pass, or as few as the noise lets us count."""
        people = max(people, min(2 * self.noise, self.counts.sum() / 8))
        above = np.cumsum([0, *self.counts[::-1] + 1e-9])
        return float(2 ** np.interp(people, above, OCTAVES / 2 - np.arange(OCTAVES + 1)))

    def mean_square(self, clip: float | None = None) -> float:
        clip = clip or self.passed_by(self.counts.sum() / 200 + 3)
        sizes = np.minimum(2 ** (np.arange(OCTAVES) - OCTAVES / 2 + 0.5), clip)
        return float(np.average(sizes**2, weights=self.counts))


class Model(NamedTuple):
    w: Array
    link: Link
    sizes: Sizes
    """Of its errors, when they were last released."""


class Problem(NamedTuple):
    """What the stages know."""

    sums: RowSums
    accountant: Accountant
    people: float
    spread: float
    """The length of a typical v."""
    spectrum: Spectrum
    """On the host. Without a Gram matrix it has no vectors."""
    variance: float
    """Of y."""
    mean: Array | float = 0.0
    """Of the weights' priors: an earlier model's weights."""
    firmness: float = 0.0
    """Its strength over this fit's, squared."""


def fit(rows: Rows, accountant: Accountant, options: Options) -> Regression:
    refuse_huge_noise(rows, accountant, LEAST_SHARE**2)
    count = float(accountant.release("count", rows.count(), 1.0, COUNT_SHARE))
    people = max(count, accountant.scale(1.0, COUNT_SHARE) / 4, 1.0)
    strength = people * accountant.mu * math.sqrt(accountant.remaining)
    signal = signal_of(strength, 1, rows.width, 1.0)
    learns = signal > LEARNABLE and strength > 8 * LEARNABLE

    earlier, own = options.earlier, people * accountant.mu
    radius, centre, spread = earlier.scale if earlier else 1.0, np.zeros(rows.width - 1), 1.0
    if learns:
        radius = TABLE_RADIUS if rows.tabular else release_radius(rows, accountant, people)
        sums, spread = release_centre(InUnits(rows, Units(radius)), accountant, people)
        centre = sums.centre
    target = release_target(rows, accountant, people, 0.3 if learns else 0.85)
    if earlier is not None and not target.masses.any():
        kept = earlier.coef[0], np.asarray(earlier.intercept[0]), earlier.link
        return Regression(*kept, earlier.strength, earlier.scale)
    units = units_of(target, radius)
    rows = InUnits(rows, units)
    sums = RowSums(rows, centre, INTERCEPT * spread)

    spectrum = Spectrum(np.full(rows.width, people / rows.width), None, people)
    if learns and whitens(signal, rows.sparse):
        share = GRAM_SHARE * accountant.remaining
        values, vectors, edge = release_spectrum(rows, sums, accountant, people, share)
        spectrum = Spectrum(values, to_host(vectors).astype(np.float64), edge)
    guess = Sizes(people / 3 * (np.abs(np.arange(OCTAVES) - OCTAVES / 2 + 1) < 2), people)
    # The first errors are from the mean, since most targets may equal the median.
    mean = float(np.mean(np.clip(units.of(target.quantiles(np.arange(0.005, 1, 0.01))), -3, 3)))
    ends = np.array([-1.0, 1.0])
    model = Model(np.zeros(rows.width), Link(ends, ends + mean), guess)
    model = release_sizes(sums, accountant, model, share_for(accountant, people / 300, 0.05))
    problem = Problem(sums, accountant, people, spread, spectrum, model.sizes.mean_square())

    if earlier is not None:
        problem, model = release_earlier(problem, model, earlier, units, learns)
    if learns:
        model = stages(problem, model, target, units, strength, options)
    elif not problem.firmness:
        model = release_link(problem, model, 3, accountant.remaining)
    w, link = model.w * units.scale, model.link.extended(FAR) * units.scale + [[0], [units.origin]]
    intercept = w[-1] * sums.feature - np.sum(w[:-1] * centre)
    together = np.array([own * math.sqrt(1 + problem.firmness)])
    return Regression(w[:-1] / radius, np.asarray(intercept), link, together, radius)


def release_earlier(
    problem: Problem, constant: Model, earlier: Earlier, units: Units, learns: bool
) -> tuple[Problem, Model]:
    """It takes the constant's place if it is better or, where nothing is learnt, no worse."""
    sums, accountant, people = problem[:3]
    assert earlier.link is not None
    coef, (knots, values) = earlier.coef[0] * units.radius, earlier.link[:, 1:-1]
    w = np.append(coef, (earlier.intercept[0] + np.sum(coef * sums.centre)) / sums.feature)
    link = Link(knots / units.scale, (values - units.origin) / units.scale)
    share = share_for(accountant, people / 300, 0.05 if learns else 0.5)
    model = release_sizes(sums, accountant, Model(w / units.scale, link, constant.sizes), share)
    explained = min(1 - model.sizes.mean_square() / problem.variance, 0.999)
    ratio = float(earlier.strength_with(people)[0]) / (people * accountant.mu)
    if explained < (USEFUL if learns else 0) or not (learns or explained or ratio > 1):
        return problem, constant
    if learns:
        ratio = min(ratio, WORTH * math.sqrt(explained / (1 - explained)))
    return problem._replace(mean=model.w, firmness=ratio**2), model


def stages(
    problem: Problem,
    model: Model,
    target: Distribution,
    units: Units,
    strength: float,
    options: Options,
) -> Model:
    """Each starts where the last ended, with a narrower clip and a better link. Only a strong
    signal can afford more than one. `strength` is the people over the least noise on their count.
    """
    sums, accountant, people, _, spectrum = problem[:5]
    width = len(model.w)
    count = int(np.clip(math.log(strength / width / 1.5, 3), 1, STAGES))
    hidden = spectrum.edge * width / people  # the noise in the Gram matrix, which slows the rounds
    most = min(2 * strength**0.5 / width**0.25, ROUNDS / math.sqrt(count))
    rounds = options.steps or int(min(3 + 6 * math.sqrt(hidden), most))
    knots = min(3 + 2 * int(max(math.sqrt(strength) / 10 - 1, 0)), KNOTS)
    for_link = float(np.clip(25 / strength, *LINK_SHARES))
    least_clip = LEAST_CLIP * max(count - 1, 1)

    def stage(model: Model, share: float, for_link: float) -> Model:
        model = release_weights(problem, model, rounds, share * (1 - for_link), least_clip)
        own = min(share_for(accountant, people / 300, 1), share * for_link / 3)
        model = release_sizes(sums, accountant, model, own)
        return release_link(problem, model, knots, share * for_link - own)

    def better(straight: Model, bent: Model) -> Model:
        share = share_for(accountant, people / 1000, 0.02)
        both = [release_sizes(sums, accountant, own, share) for own in (straight, bent)]
        clip = max(own.sizes.passed_by(people / 200 + 3) for own in both)
        return both[both[1].sizes.mean_square(clip) < BETTER * both[0].sizes.mean_square(clip)]

    start = model
    for left in options.track(range(count, 0, -1)):
        plan = accountant.remaining / (left + 2 if left > 1 else 1), for_link
        model = stage(model, *plan)
        if left < count or count == 1:
            continue
        if model.sizes.mean_square() > NOISY * problem.variance:
            for_link = NOISY_LINK
        elif knots > 5 and (bent := quantile_link(target, units, knots, start.sizes)):
            # Stages bend the link slowly, as the weights make up for it. So try a bent start.
            model = better(model, stage(start._replace(link=bent), *plan))
    return model


# Scales. Nothing is assumed of the rows' or the target's.


def share_for(accountant: Accountant, noise: float, most: float) -> float:
    """The share that gives a count this noise, but no more than `most` of what is left."""
    wanted = max((accountant.scale(1.0, 1.0) / noise) ** 2, LEAST_SHARE)
    return min(wanted, most * accountant.remaining)


def standing_out(counts: Array, noise: float) -> Array:
    """The counts that noise cannot explain, and the tails above those. The rest become 0."""
    runs = np.convolve(counts, np.ones(3), "same") / math.sqrt(3)
    kept = (np.maximum(counts, runs) > STANDS_OUT * noise) & (counts > 2 * noise)
    for i in range(1, len(counts)):
        kept[i] |= kept[i - 1] and counts[i] > 1.5 * noise
    return np.where(kept, counts, 0.0)


def release_radius(rows: Rows, accountant: Accountant, people: float) -> float:
    """A power of two that few rows pass. If none stands out, it leaves nothing of them."""

    def cells(x: Array, y: Array) -> Array:
        return np.frexp(np.clip(peaks(x), 2.0**-64, 2.0**63))[1] + 63

    share = share_for(accountant, people / 100, 0.1)
    counts = accountant.release("row sizes", rows.histogram(cells, 128), 1.0, share)
    below = np.cumsum(standing_out(counts, accountant.scale(1.0, share)))
    top = int(np.searchsorted(below, 0.998 * below[-1])) if below[-1] else 127
    return 2.0 ** (top - 63 + math.ceil(math.log2(rows.width) / 2))


def release_target(rows: Rows, accountant: Accountant, people: float, most: float) -> Distribution:
    """With few people it takes a large share: a constant that is far off is the worst of models.

    Noise can fill one of so many bins, at any size. So the sizes that were found are counted again,
    and what lies well past the largest that holds up is dropped.
    """
    share = max(share_for(accountant, people / 300, 0.03), share_for(accountant, people / 55, most))
    each = share / float(np.clip(people / accountant.scale(1.0, share) / 14, 3, 8))
    # Only a target that is far from zero takes all the rounds that it may.
    rounds = max(int(0.8 * (accountant.remaining - each) / each), 2)
    (found,) = release_distributions(
        rows, accountant, "target", lambda x, y, j: (y, 0), 1, people, each * rounds, rounds
    )

    def size_of(y: Array) -> Array:
        return (np.frexp(np.maximum(np.abs(y), 1e-300))[1] - 1) // 2

    own = np.minimum(size_of(found.lows), size_of(found.highs))
    sizes = np.unique(own[found.masses > 0])[::-1]
    exact = rows.histogram(lambda x, y: np.searchsorted(-sizes, -size_of(y)), len(sizes) + 1)
    above = np.cumsum(accountant.release("largest targets", exact, 1.0, each))[:-1]
    noise = accountant.scale(1.0, each) * np.sqrt(1 + np.arange(len(sizes)))
    held = sizes[(above > CONFIRMED * noise) & (found.masses.sum() > 4 * found.noise)]
    return found._replace(masses=found.masses * (own <= held[0] + 1 if len(held) else 0))


def units_of(target: Distribution, radius: float) -> Units:
    """If no target was found, the scale is so small that the model predicts 0."""
    median, tails = float(target.quantiles(0.5)), np.array([0.25, 0.1, 0.0])
    spreads = [*(target.quantiles(1 - tails) - target.quantiles(tails)), abs(median) / 2**30, 1e-30]
    return Units(radius, median, float(next(filter(None, spreads))))


def release_sizes(sums: RowSums, accountant: Accountant, model: Model, share: float) -> Model:
    """If no size of error stands out, the last ones stay."""
    exact, noise = sums.error_sizes(model.w, model.link, OCTAVES), accountant.scale(1.0, share)
    kept = standing_out(accountant.release("error sizes", exact, 1.0, share), noise)
    return model._replace(sizes=Sizes(kept, noise)) if kept.any() else model


# The weights. They are z = spread · w here, along the Gram matrix's eigenvectors.


def turned(problem: Problem, v: Array, back: bool = False) -> Array:
    vectors = problem.spectrum.vectors
    return v if vectors is None else product(v[None, :], vectors.T if back else vectors)[0]


def release_weights(
    problem: Problem, model: Model, rounds: int, share: float, least_clip: float
) -> Model:
    sums, accountant, people, spread, (values, vectors, edge), variance, mean, firmness = problem
    sizes, noise = model.sizes, accountant.scale(1.0, share)
    hopes = values + min(edge / 4, people / len(values))  # noise hides the small eigenvalues

    def noise_at(clip: float) -> Array:
        """The variance of the mean gradient, from privacy and from the sample."""
        return (clip * noise) ** 2 + sizes.mean_square(clip) * hopes

    # A clip's noise grows with it, and its bias falls with the share of people that it clips.
    ridge = noise_at(sizes.passed_by(people / 10)) / (hopes * EXPLAINED * variance)
    harm = noise * math.sqrt(np.sum(values / (values + ridge) ** 2) / people)
    clipped = min(CLIPPED[0] * harm + 5 / people, CLIPPED[1])
    clip = max(sizes.passed_by(clipped * people), least_clip * math.sqrt(sizes.mean_square()))

    ridge = noise_at(clip) / (hopes * EXPLAINED * variance * (1 - clipped))
    ridge, mean = ridge + firmness * hopes, turned(problem, np.zeros_like(hopes) + mean * spread)
    curvature = values + ridge + DAMPING * edge
    momentum = np.minimum((1 - np.sqrt((values + ridge) / curvature)) ** 2, MOMENTUM)
    z, step, seen = turned(problem, model.w * spread), 0.0, []
    for _ in range(rounds):
        w = turned(problem, z, back=True) / spread
        exact = sums.error_gradient(w, model.link, clip)
        g = turned(problem, accountant.release("gradient", exact, clip, share / rounds))
        seen.append((z, g / (1 - clipped)))
        step = momentum * step + (g - ridge * (z - mean)) / curvature
        z = z + step

    # The gradient is about linear, so the rounds' mean is one fine gradient, for one last step.
    z, g = np.average(seen, 0, np.minimum(np.arange(1, rounds + 1), rounds / 3) ** 2)
    if vectors is None:  # then there is no telling what the evidence should be
        return model._replace(w=z / spread)
    own = noise_at(clip) / (1 - clipped) ** 2
    shapes = [hopes**-tilt / np.sum(hopes ** (1 - tilt)) for tilt in (0, 0.5, 1)]
    priors = np.array([variance * people * shape / 2**k for shape in shapes for k in range(10)])
    if firmness:  # as wide as the earlier model's own noise, or a few times that
        priors = np.vstack([priors, *[own / (firmness * hopes**2) * 2**k for k in (0, 1, 2) * 10]])
    expected, ridges = priors * hopes**2 + own, own / (hopes * priors)
    misfits = np.sum((g + hopes * (z - mean)) ** 2 / expected + np.log(expected), axis=1)
    z = posterior_mean(z + (g - ridges * (z - mean)) / (values + ridges + edge / 2), misfits)
    return model._replace(w=turned(problem, z, back=True) / spread)


def posterior_mean(fits: Array, misfits: Array) -> Array:
    """Over equally likely priors. A misfit is −2 log of the evidence for one."""
    return np.average(fits, 0, np.exp((np.min(misfits) - misfits) / 2))


# The link. A knot's place is in standard deviations of the score.


def places_of(knots: int) -> Array:
    return np.linspace(-1, 1, knots) * min(3, 1 + knots / 4)


def quantile_link(target: Distribution, units: Units, knots: int, sizes: Sizes) -> Link | None:
    """The link that would make Gaussian scores into the target, unless it is nearly straight."""
    places, most = places_of(knots), sizes.passed_by(0)
    bell = np.exp(-(places**2) / 2) / np.sum(np.exp(-(places**2) / 2))
    values = np.clip(units.of(target.quantiles(np.cumsum(bell) - bell / 2)), -most, most)
    values, mean = np.float64(values), np.sum(bell * values)
    slope = np.sum(bell * values * places) / np.sum(bell * places**2)
    if slope <= 0 or np.sum(bell * (values - mean - slope * places) ** 2) < (slope / 5) ** 2:
        return None
    return Link(places * slope, 0.9 * values + 0.1 * (mean + slope * places))  # never flat


def release_link(problem: Problem, model: Model, count: int, share: float) -> Model:
    """With `count` new knots. The weights are then scaled so that its mean slope is 1."""
    sums, accountant, people, spread, spectrum, variance = problem[:6]
    places = places_of(count)
    deviation = math.sqrt(np.sum(turned(problem, model.w * spread) ** 2 * spectrum.values) / people)
    middle = model.w[-1] * sums.feature
    if spectrum.vectors is None and deviation:
        # Without a Gram matrix that is a guess. Far knots measure the scores' mean distance.
        far, own = 2 * math.sqrt(variance), share / 6
        exact = sums.near_knots(model.w, Link(middle + far * np.array([-1, 0, 1]), np.zeros(3)))
        outer = accountant.release("near knots", exact, 1.0, own)[::2].sum()
        distance = far * max(outer, accountant.scale(1.0, own)) / people
        deviation, share = max(deviation, 1.25 * distance), share - own
    knots = middle + places * max(deviation, 1e-4 * math.sqrt(variance))
    w, link, sizes = model._replace(link=Link(knots, np.interp(knots, *model.link.extended(1e6))))
    near = accountant.release("near knots", sums.near_knots(w, link), 1.0, share / 4)
    doubt, noise = accountant.scale(1.0, share / 4), accountant.scale(1.0, share * 3 / 4)
    clip = sizes.passed_by(min(noise * math.sqrt(count) + 5, CLIPPED[1] * people))
    exact = sums.near_knots(w, link, clip)
    errors = accountant.release("errors near knots", exact, clip, share * 3 / 4)

    near, square = np.maximum(near, doubt), sizes.mean_square(clip)
    size = min(max(np.ptp(link.values) / np.ptp(places), deviation), 2 * math.sqrt(square))
    own = (clip * noise) ** 2 + square * near * 2 / 3
    values = link.values + correction(places, near, errors, own, size, variance / 8)
    lower = np.minimum.accumulate(values[count // 2 :: -1])
    values = np.r_[lower[:0:-1], np.maximum.accumulate(values[count // 2 :])]
    slope = max(np.average(np.diff(values) / link.gap, weights=near[1:] + near[:-1]), 0.1)
    return Model(w * slope, Link(knots * slope, values), sizes)


def correction(
    places: Array, near: Array, errors: Array, noise: Array, size: float, shift: float
) -> Array:
    """The smooth change at each knot that explains the `errors`, whose variances are `noise`.

    A prior has a constant of variance `shift`, and a slope and bends of up to about `size`.
    """
    between, inner = np.minimum(near[1:], near[:-1]) / 6, places[1:-1]
    gram = np.diag(between, 1) + np.diag(between, -1)
    gram += np.diag(near - gram.sum(axis=1))
    bends = np.maximum((places[:, None] - inner) * np.where(inner < 0, -1, 1), 0)
    line, curve = np.outer(places, places), product(bends, bends.T) * (places[1] - places[0])
    parts = [a**2 * line + b**2 * curve for a in (0.1, 0.3, 1) for b in (0, 0.1, 0.3, 1)]
    across = (shift + size**2 * np.array(parts)) @ gram
    expected = gram @ across + np.diag(noise)
    weights = solve_psd(expected, np.tile(errors, (len(parts), 1, 1)), 0.0)
    misfits = weights[:, 0] @ errors + np.linalg.slogdet(expected)[1]
    return posterior_mean(np.sum(across * weights, axis=2), misfits)
