"""`method="auto"`: full-batch softmax descent whose every setting follows from the noise.

It is refimpl's own, so this file is its definition. The fit is μ-GDP for adding or removing one
person: a row or, with groups, all of a group's rows. The classes, the width, μ, the `Options` and
the attributes of `Rows` are public. Every choice depends on those and on earlier releases alone.

A row is seen as v = [row/‖row‖ − centre, feature] @ whitener, and x = v/‖v‖. Its labels y are a
vector of zeros and ones. A fit is this list of releases:

| release        | a row adds                       | sensitivity | share of μ² | made             |
|----------------|----------------------------------|-------------|-------------|------------------|
| count          | 1                                | 1           | 0.002       | always           |
| recount        | 1                                | 1           | 0.05        | S, if few people |
| mean           | v, clipped to a radius           | the radius  | up to 0.1   | 1 to 3 times     |
| spread         | min(‖v‖, radius)                 | the radius  | 0.001       | after each mean  |
| class counts   | y/‖y‖                            | 1           | 0.03        | W, L or B        |
| labels a row   | min(‖y‖, cap)                    | the cap     | 0.005       | L                |
| accuracy       | 1 if the start is right          | 1           | up to 0.05  | S, weak signal   |
| hits           | see `earlier_model.py`           | 1           | up to 0.04  | from a model     |
| Gram matrix    | x xᵀ                             | 1           | 0.04        | strong signal    |
| gradient       | (softmax(f w x) − y) xᵀ, clipped | the clip, C | the rest    | at each step     |
| calibration    | see `calibration.py`             |             | up to 0.06  | unless L         |

S is a start from public examples, W is class weights, L is several labels a row, and B is two
classes. The listed shares add up to less than 3/4. The steps divide `accountant.remaining`, less
the shares that are still to come, so the sum is 1.

Here w holds the weights, and f is a factor on the logits. With L or B the logits have offsets, from
the class counts. With L, a sigmoid for each label takes the softmax's place. With groups a person
adds their rows' mean, times a weight of 5/6 to 1. With groups or L, a row's gradient is clipped to
1/2 and then scaled by 2C. A group adds the sum of those, times a factor of up to 2 that keeps it
within C.

What this file imports, and relies on:

- `rows.count()` and each method of `RowSums` give one of those sums, whose value cannot be read
  here. A term depends on its own row alone. It is rounded to a grid of integers, and dropped if its
  norm then passes the bound. The integers are added exactly. So one person moves the sum by at
  most its sensitivity in the L2 norm, however the rounding falls. From the mean on, the table's
  sums are the methods `offsets`, `distances`, `labels`, `label_norms`, `correct`, `gram` and
  `gradient`. `RowSums(rows, centre, feature, whitener)` sets their v.
- `accountant.release(name, sum, sensitivity, share)` alone gives a sum's value. It adds Gaussian
  noise of scale sensitivity/(μ√share), which is `accountant.scale`, and rounds to the integers.
  A symmetric matrix gets symmetric noise, at 1/√2 of that off the diagonal. The release costs
  share · μ², and is refused if the shares would pass 1. Costs add up even if they are chosen from
  earlier releases (Smith and Thakurta, arXiv 2210.17520).
- With the default δ, the accountant may lower μ once, by at most half, when it sees the count. The
  count's share then grows to match. That never adds to the cost: see `training/delta.py`.
- `refuse_huge_noise`, `draw_ahead` and `@compiled` change no value. `constant` and `to_host` move
  one between the host and the device. `product` is a @ b, and `eigh` is NumPy's.

With a weak signal the steps are plain descent, with momentum. With a strong one they take the idea
of DP-FC (Mehta et al., arXiv 2211.13403), but whiten the rows before their gradients are clipped,
so that the preconditioner does not stretch the noise. The other methods replace only `descend`.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from array_api_compat import array_namespace

from refimpl.algorithms import calibration
from refimpl.algorithms.earlier_model import Earlier, in_frame, release_strength, steadied
from refimpl.algorithms.rows import ROW_NORM, Rows, RowSums, refuse_huge_noise
from refimpl.dispatch import Array, compiled, constant, to_host
from refimpl.linear.algebra import eigh, product
from refimpl.mechanisms.releases import Accountant

# fmt: off
# The settings. A share is a fraction of μ², and the gradients get what the others leave.
COUNT_SHARE       = 0.002
MEAN_SHARES       = 0.002, 0.1  # the least and the most
SPREAD_SHARE      = 0.001
CLASS_COUNT_SHARE = 0.03
LABELS_SHARE      = 0.005
TRUST_SHARE       = 0.01
CLOSE_SHARE       = 0.05        # of the recount, and of the accuracy after it
GRAM_SHARE        = 0.04

CENTRING_ROUNDS   = 3
MIN_SPREAD        = 1e-3   # the coefficients are divided by the spread, and must fit in float16
INTERCEPT         = 0.12   # the constant feature, relative to a typical centred row
SPARSE_CENTRE     = 64     # the entries of the centre that sparse rows take, the largest
MOST_LABELS       = 16     # of a row, when their mean number is taken
LEARNABLE         = 0.6    # the signal below which a class is reported as too small
OFFSET_GAIN       = 1.3    # once the logits spread out, the rarer class needs a lower offset
GROUP_GAIN        = 3.0    # a person's signal over a row's. It is about √rows, which is private

MAX_NORM          = 0.05   # C: so small that any row near the boundary uses all that it pays for
STEPS             = 16, 24 # whitened rows need no more, and a bound keeps the time linear
MOMENTUM          = 0.3
LOGIT_NOISE       = 2.4    # what the steps' noise adds up to in a logit, at a weak signal
REVERSED          = 0.25   # a step has overshot if the next gradient's cosine is below minus this
STRONG_SIGNAL     = 15.0
SOFTER            = 0.3    # this much comes off the logits of an earlier model that is kept whole
CALM, UNSTABLE    = 4, 8   # step · top eigenvalue · C/√K: whiten down to one, stay under the other

FEW_PEOPLE        = 5      # times the count's noise: with fewer, a start is judged by finer counts
DOUBT             = 4      # the standard deviations of evidence that it takes to distrust a start
TRUSTED           = 0.4    # of the way from chance to 1: the accuracy that earns a start full trust
FULL_STEPS        = 1.2    # the signal from which a trusted start no longer shortens the steps
OUTSIDE           = 0.3    # a trusted start cuts this from a gradient outside its span
# fmt: on

TRUST = "accuracy of the public examples"


class Options(NamedTuple):
    steps: int | None = None
    start: Array | None = None
    """On the host: weights from public examples."""
    class_weight: Array | str | None = None
    """"balanced", or a weight for each class."""
    track: Callable[[Iterable[Any]], Iterable[Any]] = iter
    """The steps pass through it, as through a progress bar."""
    public_mean: Array | None = None
    """Of the examples behind the start. None to go on from a checkpoint whose fit ignored it."""
    as_many: bool = False
    """Fit two classes as any other number, to go on from a checkpoint whose fit did."""
    earlier: Earlier | None = None


class Plan(NamedTuple):
    """What a method knows when its steps begin."""

    options: Options
    people: float
    """The noisy number of people."""
    count_share: float
    """Of the release that it comes from."""
    share: float
    """The share of μ² that it may spend."""
    sums: RowSums
    """Over the centred rows."""
    offsets: Array | None
    """What to add to each logit, since descent would spend its steps on the classes' odds."""
    spread: float
    kept: Array = np.zeros(1)
    """For each class, from 0 to 1: how much of the earlier model is kept."""


class Descent(NamedTuple):
    w: Array
    """(classes, width), for the rows as `sums` sees them."""
    sums: RowSums
    used_start: bool = False
    offsets: Array | None = None
    """The plan's, if the method added them."""


class Head(NamedTuple):
    """On the host, and for rows of norm 1."""

    coef: Array
    intercept: Array
    too_small: Array
    """For each class, whether it is known to be too small to learn."""
    used_start: bool
    strength: Array
    """For a later fit: each class's. The logits are scale · z + odds + the class weights' shift."""
    scale: float
    odds: Array
    shift: Array


Method: TypeAlias = Callable[[Rows, Accountant, Plan], Descent]


def fit(rows: Rows, accountant: Accountant, options: Options, method: Method | None = None) -> Head:
    refuse_huge_noise(rows, accountant, min(SPREAD_SHARE, 0.5 / (options.steps or 1)))

    people, count_share = release_count(rows, accountant, options)
    recounted = count_share == CLOSE_SHARE
    sums, spread = release_centre(rows, accountant, people, options.public_mean, recounted)
    is_binary = rows.classes == 2 and not (rows.multilabel or options.as_many)
    odds = shift = np.zeros(rows.classes)
    too_small = np.zeros(rows.classes, bool)
    offsets, last_share = None, calibration.TEMPERATURE_SHARE
    if is_binary or rows.multilabel or options.class_weight is not None:
        noise = accountant.scale(1.0, CLASS_COUNT_SHARE)
        counts = accountant.release("class counts", sums.labels(), 1.0, CLASS_COUNT_SHARE)
        counts = np.maximum(counts, max(noise, 0.5))
    if options.class_weight is not None:
        shift, too_small = weight_shifts(rows, accountant, counts, options.class_weight)
    if rows.multilabel:
        odds = release_label_odds(sums, accountant, people, counts)
        offsets, last_share = constant(odds, rows.like), 0.0
    if is_binary:
        offsets = constant(balancing(counts + 2 * noise, rows.grouped), rows.like)
        last_share = calibration.platt_share(accountant.mu, counts.min())

    sums = RowSums(rows, sums.centre, INTERCEPT * spread)
    old, own = np.zeros(rows.classes), people * accountant.mu
    if options.earlier is not None:
        signal = signal_of(people, rows.classes, rows.width, accountant.mu)
        signal *= GROUP_GAIN**rows.grouped
        old = release_strength(rows, sums, accountant, options.earlier, people, signal, is_binary)
    strength, share = np.hypot(old, own), accountant.remaining - last_share
    plan = Plan(options, people, count_share, share, sums, offsets, spread, old / strength)
    descent = (method or descend)(rows, accountant, plan)

    # Back to rows of norm 1: the logits are w v / spread, since ‖v‖ is about the spread.
    w, whitener = to_host(descent.w).astype(np.float64), descent.sums.whitener
    w = w if whitener is None else product(w, whitener.T)
    coef = w[:, :-1] / spread
    intercept = w[:, -1] * INTERCEPT - np.sum(coef * sums.centre, axis=1)
    factor, known = 1.0, (descent.sums, descent.w, accountant)
    if is_binary:
        middle = (w[1, -1] - w[0, -1]) * INTERCEPT
        offset = 0.0 if descent.offsets is None else float(np.diff(to_host(descent.offsets))[0])
        factor, lead = calibration.release_platt(*known, spread, middle, offset)
        odds = np.array([-lead, lead]) / 2
    elif not rows.multilabel:
        factor = calibration.release_temperature(*known, coef, spread)
    if options.earlier is not None:
        factor, odds = steadied(options.earlier, plan.kept, own, factor, odds)
    coef, intercept = coef * factor, intercept * factor + (shift + odds)
    return Head(coef, intercept, too_small, descent.used_start, strength, factor, odds, shift)


def release_count(rows: Rows, accountant: Accountant, options: Options) -> tuple[float, float]:
    """The noisy number of people, and the share that it was counted with.

    A start is weighed against that number. So few people, who teach little anyway, are recounted.
    """
    count, share = float(accountant.release("count", rows.count(), 1.0, COUNT_SHARE)), COUNT_SHARE
    is_few = count < FEW_PEOPLE * accountant.scale(1.0, share)
    if is_few and options.public_mean is not None:
        count = float(accountant.release("recount", rows.count(), 1.0, share := CLOSE_SHARE))
    return max(count, accountant.scale(1.0, share), 1.0), share


def descend(rows: Rows, accountant: Accountant, plan: Plan) -> Descent:
    """A weak signal is limited by noise, and a strong one by slow descent."""
    signal = signal_of(plan.people, rows.classes, rows.width, accountant.mu)
    whiten, start = whitens(signal, rows.sparse), plan.options.start
    steps, share = plan.options.steps or default_steps(signal), plan.share - GRAM_SHARE * whiten
    memory = float(np.mean(plan.kept**2))
    logit_noise = usual = LOGIT_NOISE / min(max(signal / math.sqrt(1 - memory) / 2, 1), 30) ** 0.15
    w, sums, trust = zero_weights(rows), plan.sums, 0.0

    if start is not None and signal <= STRONG_SIGNAL:  # a strong signal needs no help
        strength = signal * GROUP_GAIN**rows.grouped
        trust_share = max(TRUST_SHARE, plan.count_share)
        public = start_weights(start, plan)
        trust = release_trust(rows, accountant, plan, public, trust_share, strength)
        w, share = constant(public * trust, rows.like), share - trust_share
        logit_noise *= 1 - trust * (1 - worth_of_steps(accountant, plan, strength))

    rate = logit_noise / (accountant.scale(MAX_NORM, share / steps) * math.sqrt(steps))
    paces = np.sqrt(1 - plan.kept[:, None] ** 2)
    rate, paces = rate * float(paces.max()), paces / paces.max()
    if whiten:
        spectrum = release_spectrum(rows, sums, accountant, plan.people, GRAM_SHARE)
        whitener, rate = whitening(spectrum, rows.classes, rate)
        sums = RowSums(rows, sums.centre, sums.feature, whitener)
    if plan.options.earlier is not None:
        old, kept = in_frame(plan.options.earlier, sums, plan.spread, usual), plan.kept[:, None]
        w = constant(kept * old + (1 - kept) * to_host(w), rows.like)

    # Later steps correct the noise of earlier ones, so the later get a little more budget.
    ramp = np.linspace(0.85, 1.15, steps)
    shares = (share * ramp / ramp.sum()).tolist()
    accountant.draw_ahead(sums.gradient(w, MAX_NORM, plan.offsets), shares)
    favoured, step_size = favouring(rows, start, trust), constant(rate * paces, rows.like)
    velocity = last = zero_weights(rows)
    for step in plan.options.track(range(steps)):
        # Softer logits keep every row contributing while the weights are mostly noise.
        done = memory + (1 - memory) * (step + trust) / steps
        factor = 1.0 if whiten else done**0.4 * (1 - SOFTER * math.sqrt(memory))
        exact = sums.gradient(w, MAX_NORM, plan.offsets, factor)
        g = favoured(accountant.release("gradient", exact, MAX_NORM, shares[step]))
        # A group's signal is stronger than `signal_of` knows, and sparse rows have no spectrum.
        if rows.grouped or rows.sparse:
            step_size, last = halved_if_reversed(step_size, g, last), g
        w, velocity = momentum_step(w, velocity, g, step_size)
    return Descent(w, sums, trust > 0, plan.offsets)


def signal_of(count: float, classes: int, width: int, mu: float) -> float:
    """The size of a class's sum of rows, over the length of the noise on it."""
    return count / classes * mu / math.sqrt(width)


def whitens(signal: float, sparse: bool) -> bool:
    return signal > STRONG_SIGNAL and not sparse


def default_steps(signal: float) -> int:
    return round(min(max(6 * math.sqrt(signal), STEPS[0]), STEPS[1]))


def zero_weights(rows: Rows) -> Array:
    return constant(np.zeros((rows.classes, rows.width), np.float32), rows.like)


@compiled
def momentum_step(w: Array, velocity: Array, g: Array, rate: Array) -> tuple[Array, Array]:
    velocity = MOMENTUM * velocity + (1 - MOMENTUM) * g
    return w - rate * velocity, velocity


@compiled
def halved_if_reversed(rate: Array, g: Array, last: Array) -> Array:
    xp = array_namespace(g)
    lengths = xp.sqrt(xp.sum(g * g)) * xp.sqrt(xp.sum(last * last))
    return xp.where(xp.sum(g * last) < -REVERSED * lengths, rate / 2, rate)


# Centring. Embeddings share a large offset, which would use up the clipping norm.


def release_centre(
    rows: Rows, accountant: Accountant, count: float, guess: Array | None = None, wary: bool = False
) -> tuple[RowSums, float]:
    """The unit rows as seen from their centre, and their mean distance from it.

    If they turn out to fill a much smaller ball, it looks again with a smaller radius.

    The centre's error is a random bias for each class of a public start. So the noisy mean is
    shrunk towards the nearest multiple of `guess`, the examples' own mean. If it is `wary`, it
    takes no shift from there that noise could explain.
    """
    centre, radius = np.zeros(rows.width - 1), 1.0
    # This share balances its own cost against the norm wasted on the centre's error.
    share = float(np.clip(math.sqrt(len(centre)) / (accountant.mu * count), *MEAN_SHARES))
    sums = RowSums(rows, centre)
    for _ in range(CENTRING_ROUNDS):
        shift = accountant.release("mean", sums.offsets(radius), radius, share) / count
        if guess is not None:
            along = np.clip(np.sum(shift * guess) / max(np.sum(guess**2), 1e-30), 0, 1)
            centre, shift, guess = along * guess, shift - along * guess, None
        # James–Stein shrinkage, then back into the ball where the true mean lies.
        noise, length = accountant.scale(radius, share) / count, max(math.hypot(*shift), 1e-30)
        shrunk = max(0.0, 1 - len(shift) * (noise / length) ** 2)
        if wary and length < noise * (math.sqrt(len(shift)) + DOUBT / math.sqrt(2)):
            shrunk = 0.0
        centre = centre + shift * min(shrunk, radius / length)
        if rows.sparse:
            centre[np.argsort(np.abs(centre))[:-SPARSE_CENTRE]] = 0

        sums = RowSums(rows, centre)
        distances = sums.distances(radius)
        spread = float(accountant.release("spread", distances, radius, SPREAD_SHARE)) / count
        resolution = 2 * accountant.scale(radius, SPREAD_SHARE) / count
        spread = min(max(spread, resolution, MIN_SPREAD), radius)
        if spread > radius / 3:
            break
        radius = 1.5 * spread
    return sums, spread


# The classes' sizes. Weighting the rows would throw signal away, so weights shift the logits.


def weight_shifts(
    rows: Rows, accountant: Accountant, counts: Array, class_weight: Array | str
) -> tuple[Array, Array]:
    """What to add to each class's logit, and which classes are too small to learn."""
    noise = accountant.scale(1.0, CLASS_COUNT_SHARE)
    least = max(2.5 * noise, 0.5)
    seen, signals = counts > least, signal_of(counts, 1, rows.width, accountant.mu)
    too_small = ~seen | (signals * GROUP_GAIN**rows.grouped < LEARNABLE)
    if not isinstance(class_weight, str):
        return np.log(np.asarray(class_weight)), too_small
    # A class that may be empty is shifted only halfway from the smallest that is not. Its weights
    # are mostly noise, and with the whole shift it would take the others' rows.
    counts = np.maximum(counts, math.sqrt(least * counts[seen].min()) if seen.any() else least)
    # Bayes' rule gives 1. With many classes, a few steps also leave a rare one's weights short.
    power = min(max(math.log(rows.classes) / 3, 1), 1.5)
    return power * np.log(counts.mean() / counts), too_small


def balancing(counts: Array, grouped: bool) -> Array:
    """For two classes, the logits at which their clipped gradients cancel.

    Each row of the rarer class pulls with the whole clipping norm. So the other's rows must have
    residuals that are shorter than that by the ratio of the counts.
    """
    ratios, norm = counts / counts.max(), ROW_NORM if grouped else MAX_NORM
    logits = np.log(ratios) + (1 - ratios) * math.log(math.sqrt(2) * norm)
    return OFFSET_GAIN * np.maximum(logits, -15)


def release_label_odds(sums: RowSums, accountant: Accountant, count: float, counts: Array) -> Array:
    """With several labels a row, the log odds of each."""
    most = math.sqrt(min(len(counts), MOST_LABELS))
    norms = accountant.release("labels a row", sums.label_norms(most), most, LABELS_SHARE)
    # The mean ‖y‖ undoes the scaling in the counts, which add up to Σ‖y‖ too.
    mean = float(norms) / count
    root = max(mean, 1.0) if mean < 0.9 * most else max(mean, counts.sum() / count)
    rates = np.clip(counts * root / count, 1e-6, 0.9)
    return np.log(rates / (1 - rates))


# A start from public examples.


def start_weights(start: Array, plan: Plan) -> Array:
    """With an intercept. After a recount it undoes the centre, which so few people make noisy."""
    w = np.pad(start, ((0, 0), (0, 1)))
    if plan.count_share == CLOSE_SHARE:
        w[:, -1] = np.sum(start * plan.sums.centre, axis=1) / plan.sums.feature
    return w


def release_trust(
    rows: Rows, accountant: Accountant, plan: Plan, w: Array, share: float, signal: float
) -> float:
    """From 0 to 1. Only the accuracy that passes chance by the noise's scale counts.

    But if the people are few or their signal is faint, there is little to fall back on. The trust
    is then full unless the counts refute it. The rows alone would pass chance by about their
    signal.
    """
    exact = plan.sums.correct(constant(w, rows.like))
    right, noise = float(accountant.release(TRUST, exact, 1.0, share)), accountant.scale(1.0, share)
    chance = 1 / rows.classes
    enough = chance + min(TRUSTED, 1.5 * signal) * (1 - chance)
    doubt = DOUBT * math.hypot(noise, enough * accountant.scale(1.0, plan.count_share))
    if (share == CLOSE_SHARE or signal < TRUSTED) and right + doubt >= enough * plan.people:
        return 1.0
    accuracy = (right - noise) / plan.people
    return float(np.clip((accuracy - chance) / (1 - chance) / TRUSTED, 0, 1))


def worth_of_steps(accountant: Accountant, plan: Plan, signal: float) -> float:
    """From 0 to 1. From a good start, a weak signal is worth less than the noise that it brings."""
    surely = max(0.0, 1 - (2 * accountant.scale(1.0, plan.count_share) / plan.people) ** 2)
    return float(min(1, surely * signal / FULL_STEPS) ** 0.6)


def favouring(rows: Rows, start: Array, trust: float) -> Callable[[Array], Array]:
    """A map that shortens a gradient outside the span of the examples' means. Noise is alike in
    all directions, but the signal lies mostly in that span.
    """
    if not trust or 2 * rows.classes > rows.width:
        return lambda g: g
    squares, mixes = eigh(product(start, start.T))
    spanning = squares > 1e-10 * squares[-1]
    basis = product(start.T, mixes[:, spanning] / np.sqrt(squares[spanning]))
    basis = np.pad(basis, ((0, 1), (0, 1)))
    basis[-1, -1] = 1  # the intercept
    vectors = constant(basis, rows.like)
    return lambda g: _shortened_outside(g, vectors, OUTSIDE * trust)


@compiled
def _shortened_outside(g: Array, vectors: Array, cut: float) -> Array:
    return (1 - cut) * g + cut * product(product(g, vectors), vectors.mT)


# Whitening.


class Spectrum(NamedTuple):
    """An estimate of the rows' Gram matrix."""

    values: Array
    """Positive, and on the host."""
    vectors: Array
    edge: float
    """Eigenvalues below about this could not be told from noise, and are all equal."""


def release_spectrum(
    rows: Rows, sums: RowSums, accountant: Accountant, count: float, share: float
) -> Spectrum:
    observed, vectors = eigh(accountant.release("Gram matrix", sums.gram(), 1.0, share))
    edge = noise_edge(accountant.scale(1.0, share), rows.width)
    values = shrunk_eigenvalues(to_host(observed).astype(np.float64), edge)
    # Unit rows make the trace equal the count: spread what is missing evenly.
    values += max(count - values.sum(), 0.01 * count) / rows.width
    return Spectrum(values, vectors, edge)


def noise_edge(scale: float, width: int) -> float:
    """About the largest eigenvalue of symmetric noise of this scale (Wigner's semicircle)."""
    return scale * math.sqrt(2 * width)


def shrunk_eigenvalues(observed: Array, edge: float) -> Array:
    """Estimates of vᵀGv, the true Gram matrix's size along each noisy eigenvector v.

    Noise moves an eigenvalue λ > edge/2 to y = λ + edge²/4λ, and hides the smaller ones. It also
    turns the eigenvector, which keeps the share 1 − edge²/4λ² of its squared length along the true
    one. We step along v, so we want not λ but that share of it: λ − edge²/4λ = √(y² − edge²).
    """
    return np.sqrt(np.maximum(np.maximum(observed, edge) ** 2 - edge * edge, 0))


def whitening(spectrum: Spectrum, classes: int, rate: float) -> tuple[Array, float]:
    """A matrix that brings the rows' largest eigenvalues down and keeps their sum, and a step that
    is stable after it. To whiten further than the step needs would only trade signal for noise.
    """
    values, vectors, edge = spectrum
    unit = math.sqrt(classes) / MAX_NORM

    def gains_at(knee: float) -> Array:
        damping = 1 / (1 + values / knee)
        return damping * values.sum() / (damping * values).sum()

    lowest = max(edge / 2, values.mean() / 3)
    knees = np.geomspace(lowest, lowest + 100 * values.sum(), 100)
    tops = [np.max(gains_at(knee) * values) for knee in knees]
    gains = gains_at(np.interp(CALM * unit / rate, tops, knees))

    roots = constant(np.sqrt(gains), vectors)
    matrix = to_host(product(vectors * roots, vectors.mT)).astype(np.float64)
    return matrix, min(rate, UNSTABLE * unit / float(np.max(gains * values)))
