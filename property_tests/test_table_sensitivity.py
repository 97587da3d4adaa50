"""From neighbouring raw tables, each release moves by no more than its report says."""

import datetime
import decimal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from property_tests.releases import watching
from property_tests.test_sensitivity import bounded_shifts
from refimpl import PrivateClassifier, PrivateRegressor

pd = pytest.importorskip("pandas")

ROWS, SECRET = 300, "a rare disease"
WILD = st.one_of(
    st.floats(),
    st.integers(-(10**400), 10**400),
    st.text(max_size=5),
    st.datetimes(),
    st.sampled_from(
        [None, True, SECRET, "1e999", [1.0, 2.0], {}, decimal.Decimal("sNaN"), b"\xff"]
    ),
)


def people(seed, count=ROWS):
    """Rows as dicts, from which pandas infers each column's dtype."""
    rng, day = np.random.default_rng(seed), datetime.datetime(2024, 5, 1)
    return [
        {
            "age": int(rng.integers(18, 90)),
            "debt": float(rng.lognormal(8) * (rng.random() < 0.3)),
            "plan": str(rng.choice(["free", "paid", "trial"])),
            "seen": day + datetime.timedelta(seconds=int(rng.integers(10**5))),
            "member since 2020": bool(rng.random() < 0.5),
            "vector": rng.normal(size=3).tolist(),
        }
        for _ in range(count)
    ]


def observe(model, x, y, groups, replay=None):
    with watching(replay) as seen:
        model.fit(x, y, groups)
    return seen


@pytest.mark.parametrize("is_numeric", [False, True])
@pytest.mark.parametrize("named", [True, False])
@settings(max_examples=max(settings.default.max_examples // 12, 3))
@given(data=st.data(), size=st.sampled_from([0, 1, 5]), epsilon=st.sampled_from([3, 300]))
def test_no_release_moves_by_more_than_its_sensitivity(is_numeric, named, data, size, epsilon):
    """A size of 0 stands for one more row in a fit without groups."""
    rows = people(seed := data.draw(st.integers(0, 99)))
    rows = rows if named else [{0: row["age"], 1: row["debt"]} for row in rows]
    own = [{name: data.draw(WILD) for name in rows[0]} for _ in range(size or 1)]
    y = np.arange(ROWS + len(own)) % 3
    groups = np.append([-1] * len(own), np.arange(ROWS) // 2) if size else None
    shared = {"epsilon": epsilon, "random_state": seed}
    model = PrivateClassifier(classes=range(3), steps=2, **shared)
    model = PrivateRegressor(**shared) if is_numeric else model

    rest = slice(len(own), None)
    first = observe(model, pd.DataFrame(rows), y[rest], groups[rest] if size else None)
    report, encoding, coef = model.privacy_report_, model.encoding_, model.coef_
    # Whatever pandas would make of the person's cells, it is at worst a column of objects.
    second = observe(model, pd.DataFrame(own + rows, dtype=object), y, groups, first)

    assert (model.privacy_report_, model.encoding_) == (report, encoding)
    np.testing.assert_array_equal(model.coef_, coef)
    names = bounded_shifts(report, first, second)
    assert "column sizes" in names
    assert epsilon == 3 or "column codes" in names


@pytest.mark.parametrize("grouped", [False, True])
def test_each_sum_is_that_of_its_parts_and_a_person_reaches_its_bound(grouped):
    x, y = pd.DataFrame(people(0)), np.arange(ROWS) % 3
    owners = np.arange(ROWS) // 4 if grouped else np.arange(ROWS)
    x.iloc[1:4] = x.iloc[[0, 0, 0]].to_numpy() if grouped else x.iloc[1:4]
    y[:4], model = 0, PrivateClassifier(100, classes=range(3), steps=2, columns={"vector": 3})

    def sums(rows, replay=None):
        return observe(model, x[rows], y[rows], owners[rows] if grouped else None, replay)

    whole = sums(owners >= 0)
    for both, one, rest in zip(
        whole, sums(owners == 0, whole), sums(owners > 0, whole), strict=True
    ):
        np.testing.assert_array_equal(both.exact, one.exact + rest.exact, both.name)
        if both.name.startswith("column"):
            assert np.linalg.norm(one.exact) == pytest.approx(one.bound)


def test_a_category_that_one_person_has_leaves_no_trace(tmp_path):
    rows, y = people(0), np.arange(ROWS) % 3
    rows[0] |= {"plan": SECRET}
    model = PrivateClassifier(8, classes=range(3), random_state=0).fit(rows, y)
    model.save(tmp_path / "model")
    assert not any(word in (tmp_path / "model").read_bytes() for word in (b"disease", b"trial"))
    assert [len(c.hashes) for c in model.encoding_.columns if c.name == "plan"] == [3]
