"""Clipping each person's summed gradient. Its sensitivity is in `property_tests`."""

import numpy as np
import pytest

from refimpl import PrivateClassifier, limits
from refimpl.algorithms.rounding import described
from refimpl.mechanisms.exact_sum import (
    BOUND,
    PERSON,
    outer_products,
    pair_products,
    people_sum,
    person_sum,
)

SIZES = [1, 1, 2, 5, 5, 11, 16, 17, 40, 64, 65, 200, 1500]


@pytest.fixture(scope="module")
def people(blobs):
    groups = np.random.default_rng(0).permutation(np.repeat(np.arange(len(SIZES)), SIZES))
    return *blobs(len(groups)), groups


def fit(*args, **options):
    return PrivateClassifier(8, classes=range(3), random_state=0, steps=3).fit(*args, **options)


@pytest.mark.parametrize("size", [1, 2, 16, 17, 64, 65, 1500])
@pytest.mark.parametrize("alike", [False, True])
def test_a_person_adds_their_clipped_sum(size, alike):
    rng = np.random.default_rng(size)
    q, r = rng.integers(-40, 41, (size, 20), np.int8), rng.integers(-40, 41, (6, size), np.int8)
    if alike:
        q[:], r[:] = q[0], r[:, :1]
    own = r.astype(int) @ q
    most = (2 if size <= 16 else 0.5) / 2 ** max(0, size.bit_length() - 8)
    expected = PERSON * own * min(most, BOUND / np.linalg.norm(own))
    found = [person_sum(outer_products(None, own.shape, clips_people=True), own, size)]
    if size <= 64:
        rows = described(q, np.ones(size), np.zeros(size, np.int32), np.ones(size, bool))
        found.append(people_sum(r, rows, [(slice(0, size), pair_products(q, seats=size))]))
    for term in found:
        assert np.linalg.norm(term - expected) < 0.13 * np.linalg.norm(expected)
        assert np.linalg.norm(term) <= BOUND * PERSON


@pytest.mark.parametrize("with_scratch", [False, True])
def test_any_order_in_any_batches_gives_one_model(people, tmp_path, with_scratch):
    order = np.random.default_rng(1).permutation(len(people[0]))
    batches = [tuple(a[part] for a in people) for part in np.array_split(order, 7)]
    streamed = fit(batches, scratch=tmp_path if with_scratch else None)
    np.testing.assert_array_equal(streamed.coef_, fit(*people).coef_)
    assert not list(tmp_path.iterdir())


def test_ten_rows_a_person_are_worth_more_than_their_mean(blobs):
    x, y = blobs(4000, width=128, classes=40, noise=1.5)
    model = PrivateClassifier(3, classes=range(40), random_state=0)
    one_each = model.fit(x[:300], y[:300]).score(x[3000:], y[3000:])
    ten_each = model.fit(x[:3000], y[:3000], np.arange(3000) // 10).score(x[3000:], y[3000:])
    assert ten_each > one_each + 0.3


def test_people_who_do_not_fit_in_memory_are_refused_at_once(people, monkeypatch):
    monkeypatch.setattr(limits, "memory", lambda: 5e4)
    with pytest.raises(MemoryError, match=r"gathering each group's rows.*scratch="):
        fit(*people)


def test_large_people_in_two_classes_do_not_make_descent_overshoot():
    rng, scales = np.random.default_rng(0), np.arange(1, 49) ** -0.5
    y = rng.integers(2, size=15_000)
    x = (0.12 * rng.normal(size=(2, 48))[y] + rng.normal(size=(len(y), 48))) * scales + 0.3

    def score(method):
        model = PrivateClassifier(3, classes=[0, 1], method=method, random_state=0)
        return model.fit(x[3000:], y[3000:], np.arange(12_000) // 20).score(x[:3000], y[:3000])

    assert score("auto") > score("adam") - 0.02
