"""One more person, anywhere in the stream, moves each table of `private_score` by its sensitivity.

The tables are read where the noise is added, and compared in Python's integers. Later tables are
shaped by earlier releases, so the neighbours are shown the same ones.
"""

import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from property_tests.releases import watching
from refimpl import PrivateClassifier

WIDTH = 37


@functools.cache
def tied_model(classes, multilabel):
    """Two classes have the same weights in reverse, so rounding decides a symmetric row's class."""
    y = np.eye(classes, dtype=int) if multilabel else range(classes)
    model = PrivateClassifier(classes=range(classes), steps=1).fit(np.eye(classes, WIDTH), y)
    w = np.random.default_rng(0).normal(size=WIDTH)
    model.coef_, model.intercept_ = np.stack([w, w[::-1], *[-w] * (classes - 2)]), np.zeros(classes)
    return model


def tables(model, x, y, groups, size, replay=None):
    parts = [x, y] if groups is None else [x, y, groups]
    batches = [tuple(part[i : i + size] for part in parts) for i in range(0, len(x), size)]
    with watching(replay) as seen:
        return seen, model.private_score(batches, epsilon=1).releases


@pytest.mark.parametrize(("classes", "multilabel"), [(3, False), (2, False), (7, True)])
@given(st.data(), st.booleans(), st.integers(7, 70), st.integers(0, 2**32))
def test_a_person_moves_each_table_by_at_most_its_sensitivity(
    classes, multilabel, data, grouped, size, seed
):
    model, rng = tied_model(classes, multilabel), np.random.default_rng(seed)
    shape, values = ((classes,), 2) if multilabel else ((), classes)
    x = rng.normal(size=(60, WIDTH))
    x, y = x + x[:, ::-1], rng.integers(values, size=(60, *shape))
    groups = rng.geometric(0.2, 60) if grouped else None
    count = data.draw(st.integers(1, 40)) if grouped else 1
    finite = st.floats(allow_nan=False, allow_infinity=False)
    own_x = data.draw(arrays(float, (count, WIDTH), elements=finite))
    own_y = data.draw(arrays(int, (count, *shape), elements=st.integers(0, values - 1)))
    places = data.draw(arrays(int, count, elements=st.integers(0, 60)))

    before, releases = tables(model, x, y, groups, size)
    more = np.insert(x, places, own_x, axis=0), np.insert(y, places, own_y, axis=0)
    after, _ = tables(model, *more, np.insert(groups, places, 0) if grouped else None, size, before)
    alone, _ = tables(model, own_x, own_y, np.zeros(count, int) if grouped else None, size, before)
    assert len(releases) == 3
    for a, b, own, release in zip(before, after, alone, releases, strict=True):
        np.testing.assert_array_equal(b.exact - a.exact, own.exact)
        moved = sum(n * n for n in own.exact.ravel().tolist())
        assert moved <= (a.scale * release.sensitivity / release.scale) ** 2
    assert alone[0].exact.any()
