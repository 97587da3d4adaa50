"""Mechanisms from the literature on testing privacy, sound and broken. Each claims ε = 1.

The sparse vectors are Algorithms 1 to 6 of Lyu, Su and Li (2017). The rest are the benchmark of
Ding et al. (2018). A record moves each query's answer by up to 1 either way, and one bin of a
histogram by 1.
"""

import numpy as np

from refimpl.testing import Field
from tests.testing.steps.planted import BIT, ONE, REPLACE, ROWS, SIGMA, UNIT, Mechanism, total

QUERIES, FEW_QUERIES = (Field((10,), -1, 1),), (Field((5,), -1, 1),)
BINS = (Field((), 0, 4, "int64"),)


def sparse_vector(threshold_scale, query_scale, cutoff=1, redraws=False, tells=False):
    def mechanism(rng, x):
        answers = x.sum(axis=0) + rng.laplace(scale=query_scale, size=x.shape[1])
        threshold, released, hits = 1 + rng.laplace(scale=threshold_scale), [], 0
        for answer in answers.tolist():
            above = answer >= threshold
            released.append(answer if above and tells else above)
            hits += above
            if hits == cutoff:
                break
            if above and redraws:
                threshold = 1 + rng.laplace(scale=threshold_scale)
        return released

    return Mechanism(mechanism, QUERIES, runs=None)


def noisy_max(law, pick):
    return Mechanism(
        lambda rng, x: pick(x.sum(axis=0) + getattr(rng, law)(scale=2, size=5)),
        FEW_QUERIES,
        runs=None,
    )


def histogram(scale):
    return Mechanism(
        lambda rng, y: np.bincount(y, minlength=5) + rng.laplace(scale=scale, size=5),
        BINS,
        runs=None,
    )


SOUND = {
    "sparse vector 1": sparse_vector(2, 4),
    "sparse vector 1, two answers": sparse_vector(2, 8, cutoff=2),
    "sparse vector 2": sparse_vector(4, 8, cutoff=2, redraws=True),
    "noisy max, Laplace": noisy_max("laplace", np.ndarray.argmax),
    "noisy max, exponential": noisy_max("exponential", np.ndarray.argmax),
    "histogram": histogram(1),
}

BROKEN = {
    "sparse vector 3: it tells the noisy answer": sparse_vector(2, 2, tells=True),
    "sparse vector 4: too little noise on the queries": sparse_vector(4, 4 / 3),
    "sparse vector 5: no noise on the queries": sparse_vector(2, 0, cutoff=None),
    "sparse vector 6: no cutoff": sparse_vector(2, 2, cutoff=None),
    "noisy max, Laplace: it tells the value": noisy_max("laplace", np.ndarray.max),
    "noisy max, exponential: it tells the value": noisy_max("exponential", np.ndarray.max),
    # Its scale is ε in place of 1/ε, which is a fault below 1. This is the ratio at ε = 0.7.
    "histogram: the wrong scale": histogram(0.7**2),
}


def added(f, law, scale):
    def mechanism(rng, share, x, size):
        exact = f(x)
        return exact + getattr(rng, law)(scale=share * scale, size=(size, *np.shape(exact)))

    return mechanism


def geometric_count(rng, share, x, size):
    return len(x) + np.diff(rng.geometric(-np.expm1(-1 / share), (size, 2)))


def response(rng, share, bits, size):
    return bits[0] ^ (rng.random(size) < 1 / (1 + np.exp(1 / share)))


def largest(rng, share, x, size):
    return added(lambda x: x.sum(axis=0), "laplace", 2)(rng, share, x, size).argmax(axis=1)


# Each takes a share of the noise that it needs, and draws many runs at once.
SCALED = {
    "Laplace sum": Mechanism(added(np.sum, "laplace", 1), UNIT),
    "Laplace sums, 5 wide": Mechanism(
        added(lambda x: x.sum(axis=0), "laplace", 5), (Field((5,), 0, 1),), settings=REPLACE
    ),
    "histogram": Mechanism(added(lambda y: np.bincount(y, minlength=5), "laplace", 1), BINS),
    "geometric count": Mechanism(geometric_count),
    "randomised response": Mechanism(response, BIT, settings=ONE),
    "noisy max": Mechanism(largest, FEW_QUERIES),
    "Gaussian sum": Mechanism(added(np.sum, "normal", SIGMA), UNIT, 1e-5),
    "Gaussian clipped sum, 4 wide": Mechanism(added(total, "normal", SIGMA), ROWS, 1e-5),
}
