"""Correct implementations of the functions, each written unlike refimpl's, on any array."""

import functools
import math

import numpy as np
from array_api_compat import array_namespace
from scipy import integrate, optimize, special

from refimpl.dispatch import constant, to_host, working_dtype


def in_working_precision(function):
    """Computes in at least float32, and returns the first argument's dtype."""

    @functools.wraps(function)
    def wrapped(first, *others):
        xp = array_namespace(first)
        widened = [
            xp.astype(a, working_dtype(first)) if getattr(a, "ndim", 0) > 1 else a
            for a in (first, *others)
        ]
        return xp.astype(function(xp, *widened), first.dtype)

    return wrapped


def lengths(x):
    return array_namespace(x).linalg.vector_norm(x, axis=-1, keepdims=True)


def clip_by_division(x, max_norm):
    return x / array_namespace(x).clip(lengths(x) / max_norm, min=1.0)


def clip_by_squares(x, max_norm):
    xp = array_namespace(x)
    squares = xp.sum(x * x, axis=1, keepdims=True)
    return xp.where(squares > max_norm**2, x * (max_norm * squares**-0.5), x)


@in_working_precision
def psd_by_svd(xp, x):
    symmetric = (x + x.mT) / 2
    _, values, right = xp.linalg.svd(symmetric)
    return (symmetric + right.mT @ (values[..., None] * right)) / 2


@in_working_precision
def psd_by_subtraction(xp, x):
    symmetric = (x + x.mT) / 2
    values, vectors = xp.linalg.eigh(symmetric)
    root = vectors * xp.sqrt(xp.clip(-values, min=0.0))[..., None, :]
    return symmetric + root @ root.mT


def delta_of(mu, epsilon):
    below = special.ndtr(-epsilon / mu - mu / 2)
    return special.ndtr(-epsilon / mu + mu / 2) - math.exp(epsilon) * below


def solve_for_epsilon(delta_at, delta):
    return 0.0 if delta_at(0) <= delta else optimize.brentq(lambda e: delta_at(e) - delta, 0, 400)


def epsilon_by_root(noise_multiplier, steps, delta):
    return solve_for_epsilon(lambda e: delta_of(steps**0.5 / noise_multiplier, e), delta)


def epsilon_by_integral(noise_multiplier, steps, delta):
    """δ is the mean of (1 − e^(ε − loss))₊ over the privacy loss, which is N(μ²/2, μ²)."""
    mu = steps**0.5 / noise_multiplier

    def delta_at(epsilon):
        start = epsilon / mu - mu / 2
        z = np.linspace(start, max(start, 0) + 10, 4097)
        return integrate.romb(
            -np.expm1(mu * (start - z)) * np.exp(-z * z / 2), z[1] - z[0]
        ) / math.sqrt(2 * math.pi)

    return solve_for_epsilon(delta_at, delta)


def epsilon_by_renyi(noise_multiplier, steps, delta):
    """Sound, and loose."""
    orders = 1 + np.geomspace(0.01, 1e4, 100)
    return np.min(orders * steps / (2 * noise_multiplier**2) - math.log(delta) / (orders - 1))


def plus(x, draws, scale):
    return x + scale * constant(np.asarray(draws), like=x)


def normal(shape):
    return np.random.default_rng().standard_normal(tuple(shape))


def noise_by_inversion(x, scale):
    return plus(x, special.ndtri(np.random.default_rng().uniform(size=tuple(x.shape))), scale)


def noise_by_box_muller(x, scale):
    radius, angle = np.random.default_rng().uniform(size=(2, *x.shape))
    return plus(x, np.sqrt(-2 * np.log1p(-radius)) * np.cos(2 * np.pi * angle), scale)


def targets(y, w):
    return constant(np.eye(w.shape[0])[to_host(y)], like=w)


def residuals(w, x, y):
    xp, logits = array_namespace(x), x @ w.mT
    top = xp.max(logits, axis=1, keepdims=True)
    log_total = top + xp.log(xp.sum(xp.exp(logits - top), axis=1, keepdims=True))
    return xp.exp(logits - log_total) - targets(y, w)


def gradients_row_by_row(w, x, y, max_norm):
    xp = array_namespace(x)
    each = xp.reshape(residuals(w, x, y)[:, :, None] * x[:, None, :], (x.shape[0], -1))
    return xp.reshape(xp.sum(clip_by_division(each, max_norm), axis=0), w.shape)


def gradients_in_batches(w, x, y, max_norm):
    xp, total = array_namespace(x), 0
    for start in range(0, x.shape[0], 256):
        span = slice(start, min(start + 256, x.shape[0]))
        rows, errors = x[span, :], residuals(w, x[span, :], y[span])
        scaled = rows * xp.clip(max_norm / (lengths(errors) * lengths(rows)), max=1.0)
        total = total + errors.mT @ scaled
    return total


def split(w, x, y, forget_indices):
    """The retained rows and their targets, then the forgotten ones."""
    gone = np.isin(np.arange(x.shape[0]), to_host(forget_indices))
    pairs = (to_host(x), to_host(targets(y, w)))
    return [constant(part[mask], like=x) for mask in (~gone, gone) for part in pairs]


def identity(size, like):
    return constant(np.eye(size), like)


@in_working_precision
def removal_by_qr(xp, w, x, y, forget_indices, l2_reg):
    rows, wanted, _, _ = split(w, x, y, forget_indices)
    count, width = rows.shape
    q, r = xp.linalg.qr(xp.concat([rows, (count * l2_reg) ** 0.5 * identity(width, x)]))
    return xp.linalg.solve(r, q[:count, :].mT @ wanted).mT


@in_working_precision
def removal_by_guos_step(xp, w, x, y, forget_indices, l2_reg):
    """From the forgotten rows' gradient, with a downdated Hessian and its explicit inverse."""
    rows, _, gone, wanted = split(w, x, y, forget_indices)
    gradient = (gone @ w.mT - wanted).mT @ gone + gone.shape[0] * l2_reg * w
    hessian = x.mT @ x - gone.mT @ gone + rows.shape[0] * l2_reg * identity(x.shape[1], x)
    return w + gradient @ xp.linalg.inv(hessian)


def sampled_by_loss_distribution(noise_multiplier, sampling_rate, steps, delta):
    """With dp-accounting's own grid and curve."""
    import dp_accounting as dp

    event = dp.PoissonSampledDpEvent(sampling_rate, dp.GaussianDpEvent(noise_multiplier))
    accountant = dp.pld.PLDAccountant(value_discretization_interval=2e-3)
    return accountant.compose(event, steps).get_epsilon(delta)


def sampled_by_ignoring_it(noise_multiplier, sampling_rate, steps, delta):
    return epsilon_by_renyi(noise_multiplier, steps, delta)


def calibration_by_renyi(epsilon, delta, sampling_rate, steps):
    """Sound, and loose."""
    tail = math.sqrt(-math.log(delta))
    return math.sqrt(steps / 2) / (math.sqrt(tail**2 + epsilon) - tail)


def sampler_by_coins(n, sampling_rate, steps):
    rng = np.random.default_rng()
    return [np.flatnonzero(rng.random(n) < sampling_rate).tolist() for _ in range(steps)]


def sampler_by_sizes(n, sampling_rate, steps):
    rng = np.random.default_rng()
    for size in rng.binomial(n, sampling_rate, steps):
        yield rng.choice(n, size, replace=False)


def laplace_by_difference(x, scale):
    return plus(x, np.subtract(*np.random.default_rng().exponential(size=(2, *x.shape))), scale)


def softmax_descent(w, x, y, forget_indices, l2_reg, radius):
    """Accelerated gradient descent in float64, until the gradient proves the distance."""
    rows, wanted, _, _ = (to_host(part).astype(float) for part in split(w, x, y, forget_indices))
    smoothness = np.linalg.norm(rows, 2) ** 2 / len(rows) / 2 + l2_reg
    momentum = 1 - 2 / (math.sqrt(smoothness / l2_reg) + 1)
    ahead = last = to_host(w).astype(float)
    while True:
        errors = special.softmax(rows @ ahead.T, axis=1) - wanted
        gradient = errors.T @ rows / len(rows) + l2_reg * ahead
        if np.linalg.norm(gradient) <= l2_reg * radius:
            return constant(ahead, like=w)
        now = ahead - gradient / smoothness
        ahead, last = now + momentum * (now - last), now


def certificate_by_renyi(w, radius, epsilon, delta):
    sigma = 2 * radius * calibration_by_renyi(epsilon, delta, 1, 1)
    return noise_by_box_muller(w, sigma), sigma


def snapping(x, scale):
    """Mironov's remedy: the sum is rounded to a power of two above the scale."""
    grid = 2.0 ** math.ceil(math.log2(scale))
    return array_namespace(x).round(laplace_by_difference(x, scale) / grid) * grid


def rounded(draw):
    return lambda x, scale: x + constant(np.rint(scale * draw(tuple(x.shape))), like=x)


rounded_gaussian = rounded(normal)
rounded_laplace = rounded(lambda shape: np.random.default_rng().laplace(size=shape))


def discrete_gaussian(x, scale):
    k = np.arange(-math.ceil(9 * scale), math.ceil(9 * scale) + 1)
    chances = special.softmax(-((k / scale) ** 2) / 2)
    return x + constant(np.random.default_rng().choice(k, tuple(x.shape), p=chances), like=x)


def choose(weights):
    edges = np.cumsum(weights, axis=1)
    return np.argmax(np.random.default_rng().random((len(edges), 1)) * edges[:, -1:] < edges, 1)


def exponential_by_inversion(scores, epsilon, sensitivity):
    return choose(special.softmax(to_host(scores) * (epsilon / 2 / sensitivity), axis=1))


@functools.cache
def diffprivlib():
    """Its mechanisms. The package imports two names that scikit-learn has dropped."""
    from sklearn.tree import _tree

    vars(_tree).setdefault("DOUBLE", np.float64)
    vars(_tree).setdefault("DTYPE", np.float32)
    from diffprivlib import mechanisms

    return mechanisms


def randomised(mechanism, x):
    return np.reshape([mechanism.randomise(v) for v in np.ravel(to_host(x)).tolist()], x.shape)


def diffprivlibs_geometric(x, scale):
    return randomised(diffprivlib().Geometric(epsilon=1 / scale), x)


def diffprivlibs_discrete_gaussian(x, scale):
    mechanism = diffprivlib().GaussianDiscrete(epsilon=1, delta=1e-5)
    mechanism._scale = scale  # it takes only an ε
    return randomised(mechanism, x)


def diffprivlibs_exponential(scores, epsilon, sensitivity, kind="Exponential"):
    @functools.cache
    def mechanism(*row):
        make = getattr(diffprivlib(), kind)
        return make(epsilon=epsilon, sensitivity=sensitivity, utility=list(row))

    return [mechanism(*row).randomise() for row in to_host(scores).tolist()]


class Layer:
    """A noise layer in the plain way."""

    def __init__(self, sigma, max_norm, post_processor=None, seed=None):
        self.sigma, self.max_norm, self.rng = sigma, max_norm, self.generator(seed)
        self.post_processor = post_processor or (lambda z, mask: z)

    generator = staticmethod(np.random.default_rng)

    def __call__(self, x, mask=None):
        mask = self.checked(np.ones(x.shape[:-1]) if mask is None else to_host(mask), x)
        xp = array_namespace(x)
        return xp.where(constant(mask, x, xp.bool)[..., None], self.protect(x, mask), self.rest(x))

    def checked(self, mask, x):
        if mask.shape != x.shape[:-1] or not np.isin(mask, [0, 1]).all():
            raise ValueError("a bad mask")
        return mask

    def protect(self, x, mask):
        return self.post_processor(self.noisy(self.clip(x)), mask)

    def clip(self, x):
        return clip_by_division(x, self.max_norm)

    def noisy(self, x):
        return plus(x, self.rng.normal(size=tuple(x.shape)), self.sigma)

    def rest(self, x):
        return x

    def epsilon(self, delta, positions=1):
        return epsilon_by_renyi(self.sigma / (2 * self.max_norm), positions, delta)

    @classmethod
    def calibrated(cls, epsilon, delta, max_norm, positions=1):
        return cls(2 * max_norm * calibration_by_renyi(epsilon, delta, 1, positions), max_norm)
