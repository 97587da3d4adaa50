"""Raw tables, from their cells to a model."""

import datetime
import decimal
import zoneinfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.datasets import load_breast_cancer, load_digits, load_wine

import refimpl
from refimpl import Budget, PrivateClassifier
from refimpl.inputs import tables
from refimpl.linear.features import Features


def model(epsilon=3, **settings):
    return PrivateClassifier(epsilon, **{"classes": [False, True], "random_state": 0} | settings)


def spent_on_columns(fitted):
    return sum(r.share for r in fitted.privacy_report_.releases if r.name.startswith("column"))


@pytest.fixture(scope="module")
def data():
    rng, count = np.random.default_rng(0), 3000
    x = pd.DataFrame(
        {
            "year": rng.integers(1990, 2025, count),
            "seen": pd.to_datetime(1_700_000_000 + rng.integers(86_400, size=count), unit="s"),
            "debt": rng.lognormal(9, 2, count) * (rng.random(count) < 0.4),
            "plan": rng.choice(["free", "paid", "trial"], count),
            "height": np.where(rng.random(count) < 0.3, np.nan, rng.normal(1.7, 0.1, count)),
            "new": rng.random(count) < 0.5,
        }
    )
    votes = [x.year > 2007, x.seen > x.seen.median(), x.debt > 0, x.plan == "paid", x.height.isna()]
    return x, np.sum(votes, axis=0) + x.new.to_numpy() > 2


def test_a_raw_table_is_learnt_and_saved(data, tmp_path):
    x, y = data
    fitted = model().fit(x, y)
    assert fitted.score(x, y) > 0.9
    assert 0 < spent_on_columns(fitted) < 0.15
    fitted.save(tmp_path / "model")
    odd = x[:3].assign(plan=["unseen", None, 7], debt=[np.inf, "?", -1e308], unused=0)
    probabilities = refimpl.load(tmp_path / "model").predict_proba(odd.iloc[:, ::-1])
    assert np.isfinite(probabilities).all()
    np.testing.assert_array_equal(probabilities, fitted.predict_proba(odd))
    with pytest.raises(ValueError, match="needs the column 'plan'"):
        fitted.predict(x.drop(columns="plan"))


@pytest.mark.parametrize(
    "container",
    [
        pa.table,
        lambda x: pytest.importorskip("polars").from_pandas(x),
        lambda x: x.astype(object),
        lambda x: x.astype(str),
        lambda x: x.convert_dtypes(),
        lambda x: x.astype("category"),
        lambda x: x.to_records(index=False),
        lambda x: x.to_dict("list"),
        lambda x: x.to_dict("records"),
        lambda x: [x[:700], pa.table(x[700:], schema=pa.table(x).schema), x[:0]],
        lambda x: lambda: (x[i : i + 900].to_dict("records") for i in range(0, len(x), 900)),
    ],
)
def test_every_container_gives_the_same_model(data, container):
    x, y = data[0].sort_index(axis=1)[:1000], data[1][:1000]
    expected, found = model(steps=2).fit(x, y), model(steps=2).fit(container(x), y)
    assert found.encoding_ == expected.encoding_
    np.testing.assert_array_equal(found.coef_, expected.coef_)
    np.testing.assert_array_equal(found.predict(container(x)), expected.predict(x))


@pytest.mark.parametrize(
    "alike",
    [
        [1, 1.0, "1", " 1 ", "+1e0", True, "true", np.float32(1), decimal.Decimal(1), b"1"],
        [-1234.5, "-$1,234.50", "$-1234.5", "−1234.5 €"],
        [datetime.date(2024, 1, 2), "2024-01-02", "2024-01-02T01:00+01:00", 1_704_153_600],
        ["2024-03-14", "2024/3/14", "14 March 2024 9:30 PM", "14.03.2024", "14-Mar-2024"],
        ["2024-03-01", "2024-03", "1.3.2024", "March 1, 2024", "Mar 2024"],
        [pd.Timestamp("2024-01-02 03:04:05.6"), np.datetime64("2024-01-02T03:04:05.6", "ns")],
        [datetime.timedelta(hours=2), datetime.time(2), "02:00", np.timedelta64(120, "m")],
        [None, np.nan, pd.NaT, pd.NA, "", " ", "NaN", "N/A", np.datetime64("NaT")],
        [np.inf, "inf", "1e999", 10**400],
        ["paid", " paid", np.str_("paid")],
        ["Z\u00fcrich", "Zu\u0308rich"],
    ],
    ids=repr,
)
def test_a_cell_is_read_alone_whatever_its_type(alike):
    expected = tables.read({"a": alike[:1]}).bits()[0]
    for cell in alike:
        for other in (cell, None, 2.5, "other"):
            if not (isinstance(cell, int) and cell > 2**64):  # which pandas cannot mix with floats
                assert tables.read(pd.DataFrame({"a": [cell, other]})).bits()[0] == expected
        assert tables.read([[cell, "other"]]).bits()[0, 0] == expected


@pytest.mark.parametrize(
    ("cell", "cause"),
    [("03/04/2024", "may come first"), ("13-4-2024 9:30", "may come first"), ("4-Mar-24", "form")],
)
def test_a_date_that_could_be_misread_is_refused_unless_it_is_declared(data, cell, cause):
    x, y = data[0][["seen", "plan"]].astype(str), data[1]
    odd = x.assign(seen=x.seen.where(x.index != 1700, cell))
    match = f"row 1700 of X: the column 'seen' holds '{cell}', a date .*{cause}.*2024-01-31"
    fitted, store = model(steps=1).fit(x, y), refimpl.RemovableClassifier(classes=[False, True])
    for form in (odd, pa.table(odd.astype("category")), odd.to_dict("records")):
        with pytest.raises(ValueError, match=match):
            model().fit(form, y)
    for call in (
        lambda: fitted.predict(odd),
        lambda: fitted.predict(lambda: iter([odd[:1000], odd[1000:]])),
        lambda: model().fit(lambda: iter([(odd[:1000], y[:1000]), (odd[1000:], y[1000:])])),
        lambda: store.fit(odd, y),
    ):
        with pytest.raises(ValueError, match=match):
            call()
    declared = model(steps=1, columns={"seen": [cell]}).fit(odd, y)
    assert np.flatnonzero(declared.encoding_.rows(odd)[:, 0]).tolist() == [1700]


@pytest.mark.parametrize("codes", [[-999, *range(1, 30)], range(10_007, 40_000, 1_009)])
def test_whole_numbers_are_codes_if_their_order_says_nothing(codes):
    rng, count = np.random.default_rng(0), 6000
    kinds, age = rng.integers(30, size=count), rng.integers(18, 60, count)
    x = pd.DataFrame({"code": np.array(codes)[kinds], "age": age})
    score = 2 * rng.normal(size=30)[kinds] + (age - 40) / 10 + rng.logistic(size=count)
    fitted = model().fit(x, score > 0)
    code, age = fitted.encoding_.columns
    assert {*map(str, codes)} <= {*code.categories}
    assert not age.categories
    assert fitted.score(x, score > 0) > 0.78
    rows = fitted.encoding_.rows(x)
    np.testing.assert_allclose(Features.of(fitted.encoding_).rows(x.to_numpy(float)), rows, 0, 1e-6)
    assert refimpl.PrivateRegressor(3, random_state=0).fit(x[["code"]], score).score(x, score) > 0.3


def test_one_person_does_not_decide_which_columns_of_a_store_hold_vectors():
    x = {"age": [*range(12)], "vector": [[1.0, k] for k in range(4)] + [None] * 8}
    y, owners = [0, 1] * 6, {"ids": range(12), "groups": ["ann"] * 4 + [*"bcdefghi"]}
    store = refimpl.RemovableClassifier(classes=[0, 1], random_state=0)
    with pytest.raises(ValueError, match="'vector' has too few vectors"):
        store.fit(x, y, **owners)
    assert store.fit(x, y).encoding_.schema.widths == (0, 2)
    store.set_params(columns={"vector": 2}).fit(x, y, **owners, overwrite=True)


@pytest.mark.parametrize("factor", [1e-30, 1e-3, 1e3, -1e30])
def test_a_columns_scale_is_no_matter(data, factor):
    x, y = data
    x = x.assign(debt=x.debt * factor, year=x.year * factor)
    assert model().fit(x, y).score(x, y) > 0.89


def test_a_narrow_array_is_a_table_if_its_columns_are_unlike(blobs):
    for load, least in [(load_wine, 0.85), (load_breast_cancer, 0.92)]:
        x, y = load(return_X_y=True)
        assert model(classes=np.unique(y)).fit(x, y).score(x, y) > least
    for x, y in [blobs(), blobs(width=100), load_digits(return_X_y=True, as_frame=True)]:
        fitted = model(classes=np.unique(y), steps=1).fit(x, y)
        assert (fitted.encoding_, spent_on_columns(fitted)) == (None, 0.002)


def test_one_odd_cell_leaves_vectors_as_they_are_but_many_make_a_table(blobs):
    x, y = blobs()
    x[0, 0] = np.nan
    fitted = model(classes=range(3)).fit(x, y)
    assert fitted.encoding_ is None
    assert fitted.score(x[1:], y[1:]) > 0.9
    with pytest.raises(ValueError, match="row 0 of X has a NaN"):
        fitted.predict(x)
    x[::3, 0] = np.nan
    assert model(classes=range(3)).fit(x, y).encoding_.columns[0].empty


def test_declared_columns_cost_nothing(data):
    x, y = data
    columns = {
        "year": (1990, 2025),
        "seen": ("2023-11-14", datetime.date(2023, 11, 16)),
        "debt": (0, 1000),
        "plan": ["free", "paid", "trial"],
        "height": (1, 2.5),
        "new": [False, True],
    }
    fitted = model(columns=columns).fit(x, y)
    assert spent_on_columns(fitted) == 0
    assert fitted.score(x, y) > 0.88


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"columns": {"age": (18, 90)}}, "declares the column 'age', but X has only"),
        ({"columns": {"year": (2025, 1990)}}, r"tuple \(least, greatest\)"),
        ({"columns": {"plan": "free"}}, "a list of categories"),
        ({"columns": ["year"]}, "must be a dict"),
        ({"text": ["body"]}, "text names the column 'body'"),
        ({"columns": {}, "embedder": "some/model"}, "needs text="),
    ],
)
def test_bad_declarations_spend_nothing(data, settings, cause):
    budget = Budget(3, 1e-5)
    with pytest.raises((TypeError, ValueError), match=cause):
        model(budget=budget, **settings).fit(*data)
    assert budget.spent == 0


def test_a_vector_is_weighed_against_the_columns_beside_it(blobs):
    x, y = blobs(4000, 32, 8, noise=3)
    rng, fitted = np.random.default_rng(1), model(classes=range(8))
    alone = fitted.fit(x, y).score(x, y)
    useless = {"v": x, "ticket": [f"t{i}" for i in range(4000)], "n": rng.lognormal(size=4000)}
    assert fitted.fit(useless, y).score(useless, y) > alone - 0.01
    useful = useless | {"team": np.array(["a", "b", "c", "d"])[y % 4]}
    assert fitted.fit(useful, y).score(useful, y) > alone + 0.1


def test_a_table_resumes_from_its_checkpoint_and_goes_through_scratch(data, tmp_path):
    (x, y), people = data, np.arange(3000) // 2
    first = model(random_state=None, steps=2).fit(x, y, people, checkpoint=tmp_path / "fit")
    batches = iter([x[:1001], x[1001:]])
    again = model(random_state=None, steps=2)
    again.fit(batches, y, people, checkpoint=tmp_path / "fit", scratch=tmp_path)
    assert again.encoding_ == first.encoding_
    np.testing.assert_array_equal(again.coef_, first.coef_)
    with pytest.raises(ValueError, match="differs in its columns"):
        again.set_params(columns={"year": (0, 1)}).fit(x, y, people, checkpoint=tmp_path / "fit")


def test_public_examples_are_encoded_as_the_rows_are():
    x, y = load_wine(return_X_y=True)
    fitted = model(classes=range(3)).fit(x[1::2], y[1::2], public=(x[::10], y[::10]))
    assert fitted.privacy_report_.public_examples == 18
    assert fitted.score(x, y) > 0.8


def test_the_hour_that_a_clock_repeats_is_read_alone():
    first = datetime.datetime(2024, 10, 27, 2, 30, tzinfo=zoneinfo.ZoneInfo("Europe/Berlin"))
    times = tables.read({"a": [first, first.replace(fold=1)]}).numbers[:, 0]
    assert times[1] - times[0] == 3600


def test_no_person_has_a_say_in_the_columns_names(data):
    rows, y = data[0][:40].to_dict("records"), data[1][:40]
    rows[:5] = [row | {"a rare disease": 1} for row in rows[:5]]
    with pytest.raises(ValueError, match="only some rows of X have the key 'a rare disease'"):
        model().fit(rows, y, groups=[0] * 5 + [*range(1, 36)])
    with pytest.raises(ValueError, match="only one of them has 'a rare disease'"):
        model().fit([rows[:1], rows[5:]], y[4:])


@pytest.mark.parametrize("streamed", [False, True])
def test_no_person_has_a_say_in_which_columns_hold_vectors(streamed):
    def width(cells, **settings):
        x = pd.DataFrame({"v": cells + [None] * (40 - len(cells)), "n": np.arange(40)})
        people = [f"p{i}" for i in range(40)]
        people[:6] = ["p0", "P0", " p0"] * 2
        fitted = model(steps=1, **settings).fit([x[:1], x[1:]] if streamed else x, x.n > 9, people)
        return fitted.encoding_.columns[0].width

    assert (width([]), width(["a", [1, 2]]), width([[1, 2]] * 8)) == (0, 0, 2)
    for cells in ([[1, 2]] * 6, [[1, 2]] * 7, [[1, 2, 3]] * 6 + [[1, 2]] * 5):
        with pytest.raises(ValueError, match="one person could decide how it is read"):
            width(cells)
        assert width(cells, columns={"v": 2}) == 2


def test_one_persons_gap_does_not_show_in_the_weights_dtype(blobs):
    x, y = blobs(100, 64)
    x = pd.DataFrame(x > 0)
    gap = x.astype({0: object})
    gap.iloc[0, 0] = None
    whole, other = (model(classes=range(3), steps=1).fit(rows, y) for rows in (x, gap))
    assert whole.encoding_ is other.encoding_ is None
    assert whole.coef_.dtype == other.coef_.dtype


def test_arrays_that_would_be_poor_vectors_are_tables_or_refused():
    rng = np.random.default_rng(0)
    z = rng.normal(size=(1000, 130))
    y, fitted = z[:, 0] > 1, model(steps=1)
    ratings, spread = np.round(z[:, :30] + 3).clip(1, 5), z[:, :64] * np.logspace(-0.7, 0.7, 64)
    for x in (z[:, :3], ratings, spread):
        assert fitted.fit(x, y).encoding_ is not None
        assert fitted.fit(x / np.linalg.norm(x, axis=1, keepdims=True), y).encoding_ is None
    with pytest.raises(ValueError, match=r"very different units.*columns=\{\}"):
        fitted.fit(z * np.logspace(-2, 2, 130), y)
    assert fitted.fit(z * np.logspace(-0.5, 0.5, 130), y).encoding_ is None
