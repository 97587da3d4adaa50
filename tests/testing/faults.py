"""Planted faults, for NumPy in float32, each with a property that must catch it.

Those named `original_` are faults of `dp_transfer`'s sanitizer, or of the removal script that
`LastKCertifiedRemoval` replaces, as far as a subject's signature can show them.
"""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from refimpl.accounting import calibrate_mu
from refimpl.testing import reference
from tests.testing import functions
from tests.testing.encoders import OnHost
from tests.testing.functions import Layer, clip_by_division, lengths, normal, plus
from tests.testing.sanitizers import Covariance, Regression, Stacked


class Fault(NamedTuple):
    subject: str
    property: str
    name: str
    implementation: Any


FAULTS = []


def plant(subject, property, **implementations):
    FAULTS.extend(Fault(subject, property, *named) for named in implementations.items())


def but(base, **members):
    return type(base.__name__, (base,), members)


def in_place(x, max_norm):
    x /= np.maximum(lengths(x) / max_norm, 1)
    return x


def first_1024_rows(x, max_norm):
    return np.concatenate([clip_by_division(x[:1024], max_norm), x[1024:]])


plant(
    "clip_rows",
    "no_row_exceeds_the_bound",
    bound_one_percent_high=lambda x, c: clip_by_division(x, c * 1.01),
    bound_a_hundredth_of_a_percent_high=lambda x, c: clip_by_division(x, c * 1.0001),
    spares_rows_just_over=lambda x, c: np.where(lengths(x) > c * 1.001, clip_by_division(x, c), x),
    clips_each_entry=lambda x, c: np.clip(x, -c, c),
    ignores_the_bound=lambda x, c: clip_by_division(x, 1.0),
    misses_the_last_block=first_1024_rows,
    nan_on_a_zero_row=lambda x, c: x / lengths(x) * np.minimum(lengths(x), c),
    changes_its_input=in_place,
    returns_float64=lambda x, c: clip_by_division(x.astype(float), c),
    squeezes=lambda x, c: clip_by_division(x, c).squeeze(),
)
plant(
    "clip_rows",
    "matches_the_definition",
    bound_one_percent_low=lambda x, c: clip_by_division(x, c * 0.99),
    clips_the_whole_array=lambda x, c: clip_by_division(x.ravel(), c).reshape(x.shape),
    stretches_short_rows=lambda x, c: x * (c / np.maximum(lengths(x), 1e-30)),
)


plant(
    "clip_rows",
    "no_row_changes_another",
    divides_by_the_longest_row=lambda x, c: x / max(lengths(x).max() / c, 1),
)


def with_spectrum(change, symmetrise=True):
    def project(x):
        values, vectors = np.linalg.eigh((x + x.mT) / 2 if symmetrise else x)
        return (vectors * change(values)[..., None, :]) @ vectors.mT

    return project


plant(
    "project_psd",
    "matches_the_definition",
    reads_one_triangle=with_spectrum(lambda v: v.clip(0), symmetrise=False),
    flips_negative_eigenvalues=with_spectrum(abs),
    clamps_at_a_constant=with_spectrum(lambda v: v.clip(1e-8)),
    drops_small_eigenvalues=with_spectrum(lambda v: v * (v > 0.002 * abs(v).max())),
    shifts_the_spectrum=with_spectrum(lambda v: v - min(v.min(), 0)),
)
plant(
    "project_psd",
    "the_result_is_positive_semidefinite",
    keeps_slightly_negative_eigenvalues=with_spectrum(lambda v: v * (v > -0.002 * abs(v).max())),
    clamps_entries=lambda x: ((x + x.mT) / 2).clip(0),
)
plant(
    "project_psd",
    "projects_each_matrix_of_a_stack",
    projects_the_first_matrix=lambda x: np.broadcast_to(reference.project_psd(x[0]), x.shape),
)

exact = reference.epsilon
plant(
    "epsilon",
    "is_never_too_small",
    one_percent_low=lambda s, t, d: exact(s, t, d) * 0.99,
    a_hundredth_of_a_percent_low=lambda s, t, d: exact(s, t, d) * 0.9999,
    one_step_short=lambda s, t, d: exact(s, max(t - 1, 1), d),
    rounds_to_nearest=lambda s, t, d: round(exact(s, t, d), 2),
    fixed_delta=lambda s, t, d: exact(s, t, 1e-5),
    capped=lambda s, t, d: min(exact(s, t, d), 50),
    classical_formula_past_its_range=lambda s, t, d: (2 * t * math.log(1.25 / d)) ** 0.5 / s,
    nan_at_zero=lambda s, t, d: exact(s, t, d) or math.nan,
)


def drawing(draw):
    return lambda x, scale: plus(x, draw(x.shape), scale)


def without_the_last(shape):
    draws = normal(shape)
    draws.flat[-1] *= draws.size < 1000
    return draws


def tiled(shape):
    return np.resize(normal([min(math.prod(shape), 2**16)]), shape)


def sliding(shape, stream=normal([300_000]), starts=iter(range(10**9))):  # noqa: B008
    return np.roll(stream, next(starts))[: math.prod(shape)].reshape(shape)


rng = np.random.default_rng()
plant(
    "noise",
    "has_the_stated_scale",
    one_percent_low=lambda x, s: plus(x, normal(x.shape), s * 0.99),
    one_percent_high=lambda x, s: plus(x, normal(x.shape), s * 1.01),
    scale_as_variance=lambda x, s: plus(x, normal(x.shape), s**0.5),
    drops_the_input=lambda x, s: plus(0 * x, normal(x.shape), s),
    spares_the_last_entry=drawing(without_the_last),
    none_at_a_tiny_scale=lambda x, s: plus(x, normal(x.shape), s * (s > 1e-8)),
)
plant(
    "noise",
    "is_gaussian",
    uniform=drawing(lambda shape: rng.uniform(-(3**0.5), 3**0.5, shape)),
    laplace=drawing(lambda shape: rng.laplace(0, 0.5**0.5, shape)),
    cut_at_four_scales=drawing(lambda shape: normal(shape).clip(-3.9, 3.9)),
    magnifies_the_input=lambda x, s: plus(1.01 * x, normal(x.shape), s),
    on_a_grid=drawing(lambda shape: np.round(normal(shape) * 8) / 8),
)
plant(
    "noise",
    "is_independent_across_entries_and_calls",
    original_same_noise_on_two_calls=drawing(lambda s: np.random.default_rng(0).normal(size=s)),
    same_noise_on_every_row=drawing(lambda shape: np.broadcast_to(normal(shape[-1:]), shape)),
    short_period=drawing(tiled),
    overlapping_streams=drawing(sliding),
    shared_offset=drawing(lambda shape: 0.995 * normal(shape) + 0.1 * normal([1])),
    sums_to_zero=drawing(lambda s: (z := normal(s)) - z.mean(-1, keepdims=True) * (s[-1] > 99)),
)
plant(
    "noise",
    "a_scale_of_zero_adds_nothing",
    zero_means_the_default=lambda x, s: reference.noise(x, s or 1.0),
)
plant(
    "noise",
    "a_bad_scale_never_releases_the_input",
    original_no_noise_at_an_infinite_scale=lambda x, s: (
        x if s == math.inf else reference.noise(x, s)
    ),
)


def laplace(shape):
    return rng.laplace(size=shape)


plant(
    "laplace",
    "has_the_stated_scale",
    one_percent_low=lambda x, s: plus(x, laplace(x.shape), s * 0.99),
    one_percent_high=lambda x, s: plus(x, laplace(x.shape), s * 1.01),
    scale_as_standard_deviation=lambda x, s: plus(x, laplace(x.shape), s / 2**0.5),
    scale_as_rate=lambda x, s: plus(x, laplace(x.shape), 1 / s),
)
plant(
    "laplace",
    "is_laplace",
    gaussian=drawing(lambda shape: normal(shape) * (math.pi / 2) ** 0.5),
    one_sided=drawing(lambda shape: abs(laplace(shape))),
    truncated=drawing(lambda shape: laplace(shape).clip(-9, 9)),
    whole_numbers=drawing(lambda shape: laplace(shape).round()),
)
plant(
    "laplace",
    "is_independent_across_entries_and_calls",
    one_draw_for_all_entries=drawing(lambda shape: np.broadcast_to(laplace(1), shape)),
    one_sign_for_all_entries=drawing(lambda shape: abs(laplace(shape)) * np.sign(laplace(1))),
    fixed_seed=drawing(lambda shape: np.random.default_rng(0).laplace(size=shape)),
)
plant(
    "laplace",
    "a_scale_of_zero_adds_nothing",
    zero_means_the_default=lambda x, s: reference.laplace(x, s or 1.0),
)
plant(
    "laplace",
    "a_bad_scale_never_releases_the_input",
    skips_what_is_not_positive=lambda x, s: reference.laplace(x, s) if s > 0 else x,
)

plant(
    "low_bits",
    "low_bits_hide_the_input",
    adds_floats=drawing(normal),
    adds_laplace_floats=drawing(laplace),
    snaps_three_entries_in_four=lambda x, s: np.where(
        rng.random(x.shape) < 0.25, drawing(laplace)(x, s), functions.snapping(x, s)
    ),
    rounds_only_the_noise=drawing(lambda shape: np.round(normal(shape) * 2**10) / 2**10),
    diffprivlibs_laplace=lambda x, s: functions.randomised(
        functions.diffprivlib().Laplace(epsilon=1, sensitivity=s), x
    ),
    no_noise=lambda x, s: x,
)

rounded = functions.rounded
for subject, law, draw, correct in (
    ("integer_noise", "gaussian", normal, functions.discrete_gaussian),
    ("integer_laplace", "laplace", laplace, reference.integer_laplace),
):
    plant(
        subject,
        f"adds_fresh_discrete_or_rounded_{law}_noise",
        four_percent_low=lambda x, s, f=correct: f(x, 0.96 * s),
        twice_the_scale=lambda x, s, f=correct: f(x, 2 * s),
        rounds_towards_zero=lambda x, s, d=draw: x + (s * d(x.shape)).astype(int),
        rounds_down=lambda x, s, d=draw: x + np.floor(s * d(x.shape)).astype(int),
        adds_in_float32=lambda x, s, d=draw: np.rint(np.float32(x) + np.float32(s * d(x.shape))),
        does_not_round=lambda x, s, d=draw: x + s * d(x.shape),
        one_draw_for_all=rounded(lambda shape, d=draw: d([1]) * np.ones(shape)),
        the_other_law=rounded(laplace if draw is normal else normal),
    )
plant(
    "integer_laplace",
    "adds_fresh_discrete_or_rounded_laplace_noise",
    counts_zero_twice=lambda x, s: (
        x + rng.choice([-1, 1], x.shape) * (rng.geometric(-math.expm1(-1 / s), x.shape) - 1)
    ),
)

selected = reference.exponential
plant(
    "exponential",
    "chooses_with_the_stated_chances",
    lacks_the_half=lambda u, e, d: selected(u, 2 * e, d),
    ten_percent_high=lambda u, e, d: selected(u, 1.1 * e, d),
    half_the_epsilon=lambda u, e, d: selected(u, e / 2, d),
    ignores_the_sensitivity=lambda u, e, d: selected(u, e, 1),
    exp_overflows=lambda u, e, d: functions.choose(np.exp(u * e / 2 / d)),
    drops_rare_candidates=lambda u, e, d: functions.choose(
        (p := softmax(u * e / 2 / d, 1)) * (p > 0.003)
    ),
    sensitivity_from_the_scores=lambda u, e, d: selected(u / np.ptp(u, 1)[:, None], e, 1),
    diffprivlibs_permute_and_flip=lambda *given: functions.diffprivlibs_exponential(
        *given, "PermuteAndFlip"
    ),
)
plant(
    "exponential",
    "is_independent_across_rows_and_calls",
    one_seed=lambda u, e, d: np.argmax(u + np.random.default_rng(0).gumbel(size=u.shape), 1),
    one_draw_for_all=lambda u, e, d: np.argmax(u + rng.gumbel(size=u.shape[1]), 1),
)

sampled = reference.sampled_epsilon


def central_limit(sigma, rate, steps, delta):
    return exact(1 / (rate * math.expm1(sigma**-2) ** 0.5), steps, delta)


plant(
    "sampled_epsilon",
    "is_never_too_small",
    one_percent_low=lambda *run: sampled(*run) * 0.99,
    low_only_on_long_runs=lambda s, q, t, d: sampled(s, q, t, d) * (0.98 if t > 1000 else 1),
    one_step_short=lambda s, q, t, d: sampled(s, q, max(t - 1, 1), d),
    twice_the_delta=lambda s, q, t, d: sampled(s, q, t, 2 * d),
    rate_rounded_to_whole_batches=lambda s, q, t, d: sampled(s, 1 / math.ceil(1 / q), t, d),
    central_limit=lambda s, q, t, d: exact(s, t, d) if q == 1 else central_limit(s, q, t, d),
    amplifies_linearly=lambda s, q, t, d: q * exact(s, t, d),
    counts_expected_turns=lambda s, q, t, d: exact(s / q**0.5, t, d) * q**0.25,
)

calibrated = reference.calibration
plant(
    "calibration",
    "gives_enough_noise",
    one_percent_low=lambda *target: calibrated(*target) * 0.99,
    stops_above_the_target=lambda e, *rest: calibrated(e + 0.01, *rest),
    counts_epochs=lambda e, d, q, t: calibrated(e, d, q, math.ceil(q * t)),
    central_limit=lambda e, d, q, t: (
        math.log1p((calibrate_mu(e, d) / q) ** 2 / t) ** -0.5 if q < 1 else calibrated(e, d, q, t)
    ),
    classical_formula=lambda e, d, q, t: (2 * t * math.log(1.25 / d)) ** 0.5 / e,
    no_noise=lambda *_: 0,
)

poisson = functions.sampler_by_sizes


def changing(change):
    return lambda n, rate, steps: (change(batch, n, rate) for batch in poisson(n, rate, steps))


def shuffled(n, rate, steps):
    passes = (np.array_split(rng.permutation(n), round(1 / rate)) for _ in itertools.count())
    return itertools.islice(itertools.chain.from_iterable(passes), steps)


def one_bin_a_pass(n, rate, steps):
    """Each batch alone is a Poisson sample."""
    for _ in range(0, steps, bins := int(1 / rate)):
        places = rng.random(n) // rate
        yield from (np.flatnonzero(places == i) for i in range(min(bins, steps - _)))


def sticky(n, rate, steps):
    coins = rng.random(n) < rate
    for _ in range(steps):
        coins = np.where(rng.random(n) < 0.05, coins, rng.random(n) < rate)
        yield np.flatnonzero(coins)


def redraws_empty_batches(n, rate, steps):
    return itertools.islice(filter(len, poisson(n, rate, 1000 * steps)), steps)


plant(
    "sampler",
    "takes_each_row_at_the_stated_rate",
    two_percent_high=lambda n, q, t: poisson(n, min(1.02 * q, 1), t),
    two_percent_low=lambda n, q, t: poisson(n, 0.98 * q, t),
    rate_rounded_to_whole_batches=lambda n, q, t: poisson(n, 1 / int(1 / q), t),
    rate_rounded_to_a_byte=lambda n, q, t: poisson(n, math.ceil(q * 256) / 256, t),
    skips_empty_batches=lambda *run: filter(len, poisson(*run)),
    pads_empty_batches=changing(lambda batch, n, q: batch if len(batch) else [0]),
    with_replacement=changing(lambda batch, n, q: rng.integers(n, size=len(batch))),
    one_step_more=lambda n, q, t: poisson(n, q, t + 1),
    one_step_fewer=lambda n, q, t: poisson(n, q, t - 1),
    never_ends=lambda n, q, t: itertools.cycle(poisson(n, q, t)),
    counts_from_one=changing(lambda batch, n, q: batch + 1),
    indices_overflow=changing(lambda batch, n, q: batch.astype(np.uint16)),
)
plant(
    "sampler",
    "sizes_and_turns_are_binomial",
    shuffled=shuffled,
    fixed_size=changing(lambda batch, n, q: rng.permutation(n)[: int(n * q + rng.random())]),
    fixed_size_on_many_rows=changing(
        lambda batch, n, q: batch if n < 10_000 else rng.permutation(n)[: int(n * q)]
    ),
    truncated=changing(lambda batch, n, q: batch[: math.ceil(n * q + 2 * (n * q) ** 0.5)]),
    redraws_empty_batches=redraws_empty_batches,
    one_bin_a_pass=one_bin_a_pass,
)
plant(
    "sampler",
    "is_independent_across_rows_steps_and_calls",
    correlated_steps=sticky,
    fixed_seed=lambda n, q, t: map(np.flatnonzero, np.random.default_rng(0).random((t, n)) < q),
    repeats_after_1024_steps=lambda n, q, t: (list(poisson(n, q, min(t, 1024))) * 3)[:t],
    consecutive_rows=changing(lambda batch, n, q: (rng.integers(n) + np.arange(len(batch))) % n),
    rows_share_coins=lambda n, q, t: (
        np.flatnonzero(np.resize(rng.random(min(n, 2**16)) < q, n)) for _ in range(t)
    ),
)


def gradient_sum(size=lambda r, x: lengths(r) * lengths(x), probabilities=softmax):
    def total(w, x, y, max_norm):
        r = probabilities(x @ w.T, 1) - functions.targets(y, w)
        return (r / np.maximum(size(r, x) / max_norm, 1)).T @ x

    return total


summed = gradient_sum()
plant(
    "clipped_gradient_sum",
    "a_row_moves_the_sum_by_at_most_the_bound",
    bound_one_percent_high=lambda w, x, y, c: summed(w, x, y, c * 1.01),
    assumes_unit_rows=gradient_sum(lambda r, x: lengths(r)),
    clips_each_class=gradient_sum(lambda r, x: abs(r) * lengths(x)),
    clips_the_sum=lambda w, x, y, c: clip_by_division(summed(w, x, y, 1e30).ravel(), c).reshape(
        w.shape
    ),
)
plant(
    "clipped_gradient_sum",
    "matches_the_definition",
    takes_the_mean=lambda w, x, y, c: summed(w, x, y, c) / len(x),
    wrong_sign=lambda *args: -summed(*args),
    counts_a_bias=gradient_sum(lambda r, x: lengths(r) * np.hypot(lengths(x), 1)),
    softmax_overflows=gradient_sum(
        probabilities=lambda z, axis: np.exp(z) / np.exp(z).sum(axis)[:, None]
    ),
    drops_a_partial_batch=lambda w, x, y, c: summed(w, x[:1024], y[:1024], c),
)


def newton(hessian_rows="kept", mean_gradient=False, penalty=True):
    def step(w, x, y, forget_indices, l2_reg):
        rows, _, gone, wanted = functions.split(w, x, y, forget_indices)
        gradient = (gone @ w.T - wanted).T @ gone + penalty * len(gone) * l2_reg * w
        used = rows if hessian_rows == "kept" else x
        hessian = used.T @ used + len(used) * l2_reg * np.eye(x.shape[1], dtype=x.dtype)
        if mean_gradient:
            gradient = gradient / max(len(gone), 1) * len(rows)
        return w + np.linalg.solve(hessian, gradient.T).T

    return step


def without_the_bias(w, x, y, gone, l2_reg):
    if x.shape[1] == 1 or (x[:, -1] != 1).any():
        return removed(w, x, y, gone, l2_reg)
    return np.hstack([removed(w[:, :-1], x[:, :-1], y, gone, l2_reg), w[:, -1:]])


removed = reference.removal
plant(
    "removal",
    "equals_retraining",
    original_scales_by_the_forgotten_count=newton(mean_gradient=True),
    original_drops_the_bias=without_the_bias,
    original_features_of_half_the_width=lambda w, x, *rest: removed(w, x[:, ::2], *rest),
    original_updates_the_last_part_alone=lambda w, *rest: np.vstack(
        [w[:-1], removed(w, *rest)[-1:]]
    ),
    hessian_of_all_rows=newton(hessian_rows="all"),
    forgets_the_penalty=newton(penalty=False),
    penalty_one_percent_high=lambda w, x, y, gone, l2: removed(w, x, y, gone, l2 * 1.01),
    step_one_percent_short=lambda w, *rest: w + 0.99 * (removed(w, *rest) - w),
    forgets_the_first_row_alone=lambda w, x, y, gone, l2: removed(w, x, y, gone[:1], l2),
    does_nothing=lambda w, *rest: w,
)
plant(
    "removal",
    "forgetting_nothing_changes_nothing",
    raises_on_an_empty_request=lambda w, x, y, gone, l2: removed(
        w + 0 * int(gone[0]), x, y, gone, l2
    ),
)


descended = functions.softmax_descent
plant(
    "softmax_removal",
    "lands_within_the_radius_of_retraining",
    does_nothing=lambda w, *rest: w,
    stops_on_the_gradients_norm=lambda *a: descended(*a[:5], a[5] / a[4]),
    twice_the_radius=lambda *a: descended(*a[:5], 2 * a[5]),
    step_two_percent_short=lambda w, *rest: w + 0.98 * (descended(w, *rest) - w),
    divides_by_all_rows=lambda w, x, y, gone, l2, r: descended(
        w, x, y, gone, l2 * len(x) / (len(x) - len(gone)), r
    ),
    forgets_the_first_row_alone=lambda w, x, y, gone, *rest: descended(w, x, y, gone[:1], *rest),
)


def weighing(solve):
    """It takes the rows' number from the request's length, as a downdate does."""
    return lambda w, x, y, gone, l2, *rest: solve(
        w, x, y, gone, l2 * (len(x) - len(gone)) / (len(x) - len(set(gone))), *rest
    )


def downdate(w, x, y, gone, l2_reg):
    wanted = functions.targets(y, w)
    gram = x.T @ x - x[gone].T @ x[gone] + (len(x) - len(gone)) * l2_reg * np.eye(x.shape[1])
    return np.linalg.solve(gram, x.T @ wanted - x[gone].T @ wanted[gone]).T.astype(w.dtype)


plant("removal", "a_row_named_twice_is_forgotten_once", subtracts_it_twice=downdate)
plant("softmax_removal", "a_row_named_twice_is_forgotten_once", counts_it_twice=weighing(descended))


def certifying(sigma=lambda r, e, d: 2 * r / calibrate_mu(e, d), noise=reference.noise):
    return lambda w, *guarantee: (noise(w, sigma(*guarantee)), sigma(*guarantee))


plant(
    "certificate_noise",
    "sigma_hides_twice_the_radius",
    hides_one_radius=certifying(lambda r, e, d: r / calibrate_mu(e, d)),
    a_tenth_of_a_percent_low=certifying(lambda r, e, d: 1.998 * r / calibrate_mu(e, d)),
    classical_formula=certifying(lambda r, e, d: 2 * r * (2 * math.log(1.25 / d)) ** 0.5 / e),
)
plant(
    "certificate_noise",
    "adds_fresh_gaussian_noise_of_that_sigma",
    states_noise_that_it_omits=certifying(noise=lambda w, s: w),
    noise_of_that_norm=certifying(noise=lambda w, s: reference.noise(w, s / w.size**0.5)),
    fixed_seed=certifying(noise=drawing(lambda s: np.random.default_rng(0).normal(size=s))),
    grows_with_the_weights=lambda w, r, *rest: certifying()(w, r + float(abs(w).max()), *rest),
)


def scaled(first, second):
    return but(Stacked, scales=lambda s: np.multiply(Stacked.scales(s), [first, second]).tolist())


def aiming(change):
    return but(Stacked, set_sigmas=lambda s, eps, *rest: Stacked.set_sigmas(s, change(eps), *rest))


def unclipped_epsilon(self, delta):
    return Stacked(self.steps, 1, 1, *self.sigmas).compute_epsilon(delta)


def noise_after_projection(self, stats):
    _, rhs = Stacked.apply_noise(self, stats)
    lhs = self.add(self.project(stats[0]), self.scales()[0])
    return (lhs + lhs.mT) / 2, rhs


def remembered_scales(self, *args, **kwargs):
    Stacked.__init__(self, *args, **kwargs)
    first = Stacked.scales(self)
    self.scales = lambda: first


plant(
    "sanitizer",
    "adds_fresh_gaussian_noise_of_the_stated_scales",
    original_same_noise_on_two_calls=but(
        Stacked, draw=lambda s, shape: np.random.default_rng(id(s)).normal(size=shape)
    ),
    original_same_noise_on_every_class=but(
        Stacked,
        draw=lambda s, shape: np.broadcast_to(
            normal(shape[len(shape) > 1 and shape[0] == s.num_classes :]), shape
        ),
    ),
    hessian_noise_one_percent_low=scaled(0.99, 1),
    gradient_noise_one_percent_low=scaled(1, 0.99),
    ignores_the_class_count=but(
        Stacked, scales=lambda s: Stacked(1, s.max_norm, 1, *s.sigmas).scales()
    ),
    bound_not_squared=but(
        Stacked, scales=lambda s: (Stacked.scales(s)[0] / s.max_norm, Stacked.scales(s)[1])
    ),
)
plant(
    "sanitizer",
    "without_a_seed_noise_never_repeats",
    original_fixed_key_without_a_seed=but(
        Stacked, make_key=lambda s, seed: np.random.default_rng(7 if seed is None else seed)
    ),
)
plant(
    "sanitizer",
    "a_seed_gives_its_own_stream",
    original_fixed_key_for_seed_zero=but(
        Stacked, make_key=lambda s, seed: np.random.default_rng(42 if seed == 0 else seed)
    ),
    seed_zero_is_no_seed=but(Stacked, make_key=lambda s, seed: np.random.default_rng(seed or None)),
    refresh_does_nothing=but(Stacked, refresh_key=lambda s: None),
)
plant(
    "sanitizer",
    "epsilon_is_infinite_without_noise_or_clipping",
    original_finite_epsilon_without_clipping=but(Stacked, compute_epsilon=unclipped_epsilon),
)
plant(
    "sanitizer",
    "a_bad_sigma_is_refused",
    original_no_noise_at_an_infinite_scale=but(
        Stacked, add=lambda s, x, scale: x if scale == math.inf else Stacked.add(s, x, scale)
    ),
)
plant(
    "sanitizer",
    "sigmas_land_just_below_the_target",
    original_epsilon_slightly_over_the_target=aiming(lambda epsilon: epsilon * (1 + 1e-5)),
    original_never_uses_epsilon=aiming(lambda epsilon: 1.0),
    wastes_one_percent=aiming(lambda epsilon: epsilon * 0.99),
)
plant(
    "sanitizer",
    "wrong_stats_are_refused",
    original_lets_wrong_stats_through=but(
        Stacked, checked=lambda s, stats: Stacked.checked(s, stats[:2])
    ),
)
plant(
    "sanitizer",
    "prints_nothing",
    original_prints=aiming(lambda epsilon: print("target", epsilon) or epsilon),  # noqa: T201
)
plant(
    "sanitizer",
    "epsilon_follows_its_formula",
    counts_the_gradient_alone=but(Stacked, beta=lambda s: s.steps / s.sigmas[1] ** 2),
)
plant(
    "sanitizer",
    "projects_after_the_noise",
    projects_first=but(Stacked, apply_noise=noise_after_projection),
)
plant(
    "sanitizer",
    "projects_the_matrices",
    adds_a_ridge=but(Stacked, project=lambda s, x: with_spectrum(lambda v: v.clip(1e-6))(x)),
)
plant("sanitizer", "refuses_to_go_past_its_steps", goes_on=but(Stacked, count=lambda s, rhs: None))
plant(
    "sanitizer",
    "an_assigned_setting_takes_effect",
    keeps_its_first_scales=but(Stacked, __init__=remembered_scales),
)
plant(
    "sanitizer",
    "clips_each_row",
    bound_one_percent_high=but(Stacked, clip=lambda s, x: clip_by_division(x, s.max_norm * 1.01)),
)
plant(
    "sanitizer",
    "no_row_changes_another",
    clips_to_the_median=but(
        Stacked, clip=lambda s, x: clip_by_division(x, min(np.median(lengths(x)), s.max_norm))
    ),
)
plant(
    "sanitizer",
    "without_a_bound_nothing_changes",
    clips_to_one_by_default=but(Stacked, clip=lambda s, x: clip_by_division(x, s.max_norm or 1)),
)


def plant_in_gramian_sanitizer(subject, base, count):
    """The faults that both of the sanitizers with a Gram matrix can have."""

    def faulty(property, **members):
        plant(subject, property, **{name: but(base, **parts) for name, parts in members.items()})

    def scaled(factors):
        return {"scales": lambda s: np.multiply(base.scales(s), factors(s)).tolist()}

    def aiming(change):
        return {"set_sigmas": lambda s, eps, *rest: base.set_sigmas(s, change(eps), *rest)}

    def keyed(change):
        return {"make_key": lambda s, seed: np.random.default_rng(change(seed))}

    def first_scales(self, *arguments):
        base.start(self, *arguments)
        first = base.scales(self)
        self.scales = lambda: first

    def projects_first(self, gramian):
        return self.add(self.project(gramian), self.scales()[0])

    faulty(
        "adds_fresh_gaussian_noise_of_the_stated_scales",
        original_same_noise_on_two_calls={
            "draw": lambda s, shape: np.random.default_rng(id(s)).normal(size=shape)
        },
        bound_not_squared=scaled(lambda s: [1 / s.max_norm] + [1] * (count - 1)),
        **{
            f"noise_{i}_one_percent_low": scaled(lambda s, i=i: 1 - np.eye(count)[i] / 100)
            for i in range(count)
        },
    )
    faulty(
        "without_a_seed_noise_never_repeats",
        original_fixed_key_without_a_seed=keyed(lambda seed: 7 if seed is None else seed),
    )
    faulty(
        "a_seed_gives_its_own_stream",
        original_fixed_key_for_seed_zero=keyed(lambda seed: 42 if seed == 0 else seed),
    )
    faulty(
        "epsilon_is_infinite_without_noise_or_clipping",
        skips_a_sigma_of_zero={"compute_epsilon": lambda s, delta: sum(s.sigmas)},
    )
    faulty(
        "a_bad_sigma_is_refused",
        original_no_noise_at_an_infinite_scale={
            "add": lambda s, x, scale: x if scale == math.inf else base.add(s, x, scale)
        },
    )
    faulty(
        "sigmas_land_just_below_the_target",
        original_epsilon_slightly_over_the_target=aiming(lambda epsilon: epsilon * (1 + 1e-5)),
        ignores_the_ratios={"set_sigmas": lambda s, eps, d, *_: base.set_sigmas(s, eps, d)},
    )
    faulty("prints_nothing", original_prints=aiming(lambda eps: print(eps) or eps))  # noqa: T201
    faulty(
        "epsilon_follows_its_formula",
        gram_matrix_is_free={"beta": lambda s: base.beta(s) - s.sigmas[0] ** -2},
    )
    faulty("projects_after_the_noise", projects_first={"apply_noise_gramian": projects_first})
    faulty("projects_the_matrices", only_symmetrises={"project": lambda s, x: (x + x.mT) / 2})
    faulty("an_assigned_setting_takes_effect", keeps_its_first_scales={"start": first_scales})
    faulty("clips_each_row", clips_entries={"clip": lambda s, x: x.clip(-s.max_norm, s.max_norm)})
    faulty(
        "no_row_changes_another",
        divides_by_the_longest_row={"clip": lambda s, x: x / lengths(x).max()},
    )
    faulty(
        "without_a_bound_nothing_changes",
        clips_to_one_by_default={"clip": lambda s, x: clip_by_division(x, s.max_norm or 1)},
    )


plant_in_gramian_sanitizer("fc_sanitizer", Covariance, 2)
plant_in_gramian_sanitizer("linear_regression_sanitizer", Regression, 3)
plant(
    "fc_sanitizer",
    "epsilon_follows_its_formula",
    counts_one_step=but(Covariance, beta=Regression.beta),
)
plant(
    "fc_sanitizer",
    "a_gradient_without_a_bound_is_refused",
    releases_it=but(Covariance, apply_noise=lambda s, x: s.add(x, s.scales()[1])),
)
plant(
    "linear_regression_sanitizer",
    "wrong_stats_are_refused",
    original_lets_wrong_stats_through=but(
        Regression, apply_noise=lambda s, stats: Regression.apply_noise(s, stats[:2])
    ),
)


def tanh_gelu(self, h):
    return h * (1 + np.tanh((2 / math.pi) ** 0.5 * (h + 0.044715 * h**3))) / 2


def after_reset(change):
    def reset_parameters(self):
        old = dict(self.weights)
        OnHost.reset_parameters(self)
        self.weights |= change(self.weights, old)

    return but(OnHost, reset_parameters=reset_parameters)


def masked(self, input, noise_mask=None):
    output = OnHost.__call__(self, input)
    return output if noise_mask is None else np.where(noise_mask[..., None], output, input)


plant(
    "encoder",
    "matches_the_definition_on_random_weights",
    tanh_gelu=but(OnHost, activate=tanh_gelu),
    layer_norm_eps=but(OnHost, normalise=lambda s, h: (h - h.mean(0)) / np.sqrt(h.var(0) + 1e-6)),
    sample_variance=but(
        OnHost, normalise=lambda s, h: (h - h.mean(0)) / np.sqrt(h.var(0, ddof=1) + 1e-5)
    ),
    skips_the_third_block=but(OnHost, block=lambda s, i, h: h if i == 2 else OnHost.block(s, i, h)),
)
plant(
    "encoder",
    "is_pointwise_and_ignores_the_mask",
    normalises_over_positions=but(OnHost, normalise=lambda s, h: (h - h.mean()) / (h.std() + 1e-5)),
    obeys_the_mask=but(OnHost, __call__=masked),
)
plant(
    "encoder",
    "starts_as_the_identity_if_asked",
    bias_not_cancelled=after_reset(lambda new, old: {"down.bias": 0 * new["down.bias"]}),
    inverse_one_percent_off=after_reset(
        lambda new, old: {"down.weight": 1.01 * new["down.weight"]}
    ),
)
plant(
    "encoder",
    "a_seed_decides_the_weights_and_nothing_else",
    seeds_the_global_generator=but(OnHost, generator=lambda s: np.random.seed(s.seed) or np.random),
    fixed_weights_without_a_seed=but(
        OnHost, generator=lambda s: np.random.RandomState(s.seed or 0)
    ),
)
plant(
    "encoder",
    "reset_parameters_starts_again",
    reset_skips_a_norm=after_reset(lambda new, old: {n: old[n] for n in old if n == "1.weight"}),
)
plant(
    "encoder",
    "a_saved_encoder_comes_back",
    saves_no_weights=but(
        OnHost, save_pretrained=lambda s, path: OnHost(**s.config).save_pretrained(path)
    ),
)
plant(
    "encoder",
    "serialize_keeps_the_class_and_the_config",
    accepts_a_foreign_type=but(
        OnHost,
        deserialize=classmethod(
            lambda cls, state: cls(*list(state.values())[1:4], None, *list(state.values())[4:])
        ),
    ),
)
plant(
    "encoder",
    "wrong_sizes_are_refused",
    accepts_a_narrow_identity=but(OnHost, check_sizes=lambda s: None),
)


def layers(property, **members):
    plant("noise_layer", property, **{name: but(Layer, **m) for name, m in members.items()})


layers("clips_each_vector", clips_entries={"clip": lambda s, x: x.clip(-s.max_norm, s.max_norm)})
layers(
    "no_vector_changes_another",
    divides_by_the_longest={"clip": lambda s, x: x / max(lengths(x).max() / s.max_norm, 1)},
)
layers(
    "adds_fresh_gaussian_noise_where_the_mask_is_true",
    two_percent_low={"noisy": lambda s, x: plus(x, normal(x.shape), 0.98 * s.sigma)},
    none_in_eval_mode={"eval": lambda s: setattr(s, "sigma", 0)},
    one_draw_for_all_positions={"noisy": lambda s, x: plus(x, normal(x.shape[-1:]), s.sigma)},
    fixed_key_without_a_seed={"generator": lambda s, seed: np.random.default_rng(seed or 0)},
    inverts_the_mask={"checked": lambda s, mask, x: mask == 0},
    reads_only_boolean_masks={"checked": lambda s, mask, x: mask * (mask.dtype.kind != "i")},
    clips_after_the_noise={"protect": lambda s, x, mask: s.clip(s.noisy(x))},
    post_processes_first={"protect": lambda s, x, m: s.noisy(s.post_processor(s.clip(x), m))},
)
layers(
    "the_other_positions_come_back_as_they_were",
    clips_them={"rest": Layer.clip},
    centres_them={"rest": lambda s, x: x - x.mean()},
)
layers("a_mask_that_may_mean_something_else_is_refused", broadcasts={"checked": lambda s, m, x: m})
layers(
    "epsilon_is_never_too_small",
    one_radius={"epsilon": lambda s, d, positions: exact(s.sigma / s.max_norm, positions, d)},
    one_position={"epsilon": lambda s, d, positions: exact(s.sigma / s.max_norm / 2, 1, d)},
)
layers(
    "epsilon_is_infinite_without_noise_or_clipping",
    assumes_unit_vectors={"epsilon": lambda s, d: exact(s.sigma / 2 / (s.max_norm or 1), 1, d)},
)
layers(
    "calibrated_gives_enough_noise",
    ignores_the_positions={"calibrated": lambda e, d, c, positions: Layer.calibrated(e, d, c)},
)
