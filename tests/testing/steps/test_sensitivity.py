import asyncio
import itertools
import json
import math

import numpy as np
import pytest
from array_api_compat import array_namespace

from refimpl.testing import Field, check_sensitivity
from tests.testing.steps.planted import FAULTY_STEPS, ROWS, SOUND_STEPS, total, weights_and_bias
from tests.testing.steps.planted import LABELLED as LABELLED_ROWS

CLAIM, RETURNS = "one_record_moves_it_at_most_the_bound", "returns_an_output"
SEEDS = range(3)


def search(step, **settings):
    return check_sensitivity(step.f, step.record, step.bound, **step.settings | settings)


def sizes(failure):
    return tuple(len(failure.inputs[side][0]) for side in ("batch", "neighbour"))


@pytest.mark.thorough(seed=SEEDS[1:])
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", FAULTY_STEPS)
@pytest.mark.thorough(name=["one class weighs more", "one size unclipped"])
def test_a_planted_fault_is_found_and_its_pair_shows_it_again(name, seed):
    step = FAULTY_STEPS[name]
    report = search(step, seed=seed)
    assert not report.safe
    (failure,) = report.failures
    assert failure.property == CLAIM
    assert not search(step, pair=tuple(failure.inputs.values())).safe


@pytest.mark.thorough(seed=SEEDS[1:])
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", SOUND_STEPS)
def test_rounding_is_not_a_fault(name, seed):
    report = search(SOUND_STEPS[name], seed=seed, examples=5000 if seed else 120)
    assert report.ok, str(report)
    assert report.passed == (RETURNS, CLAIM)


@pytest.mark.parametrize(
    ("name", "smallest"),
    [
        ("no clipping", (1, 2)),
        ("1.99 when replacing", (1, 1)),
        ("the fourth row twice", (3, 4)),
        ("the tail past 64 unclipped", (64, 65)),
    ],
)
def test_the_pair_is_shrunk(name, smallest):
    step = FAULTY_STEPS[name]
    (failure,) = search(step).failures
    assert sizes(failure) == smallest
    batch, neighbour = failure.inputs.values()
    assert failure.found == pytest.approx(np.linalg.norm(step.f(*neighbour) - step.f(*batch)))
    assert len(np.unique(neighbour[0])) <= 6


@pytest.mark.thorough(least=[70])
@pytest.mark.parametrize(("least", "most"), [(1, None), (0, None), (20, 23), (70, None)])
@pytest.mark.parametrize("neighbours", ["add_remove", "replace"])
def test_batches_keep_to_the_record_and_cover_the_sizes(neighbours, least, most):
    record = (
        Field((2,), [0.1, -3], [0.3, 7]),
        Field((), 2, 5, "uint8"),
        Field(3, 10, None, "float64"),
    )
    seen = []

    def keep(*batch):
        seen.append(batch)
        return 0.0

    settings = {"min_records": least, "max_records": most, "neighbours": neighbours}
    assert check_sensitivity(keep, record, 0, examples=900, **settings).ok
    x, y, z = (np.concatenate(values) for values in zip(*seen, strict=True))
    assert [values.dtype for values in (x, y, z)] == ["float32", "uint8", "float64"]
    assert (x >= np.array([0.1, -3])).all()
    assert (x <= np.array([0.3, 7])).all()
    np.testing.assert_allclose([x.min(axis=0), x.max(axis=0)], [[0.1, -3], [0.3, 7]], rtol=1e-6)
    assert set(y) == {2, 3, 4, 5}
    assert z.min() == 10
    assert 1e30 < z.max() < math.inf
    lengths = {len(batch[0]) for batch in seen}
    fewest = max(least, neighbours == "replace")
    assert lengths >= set(range(fewest, (most or least + 64) + 1))
    assert min(lengths) == fewest
    assert most in (None, max(lengths))


@pytest.mark.thorough(library=["jax cpu"])
@pytest.mark.thorough(dtype=["bfloat16", "float16", "float64"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64"])
def test_each_library_gets_its_own_arrays(library, dtype):
    if dtype not in library.floats:
        pytest.skip(f"{library.name} has no {dtype}")

    def clipped(x, y):
        xp = array_namespace(x, y)
        assert type(x) is type(library.array([0.0]))
        assert x.dtype == getattr(library.xp, dtype)
        assert xp.isdtype(y.dtype, "integral")
        return {"sum": xp.sum(x / xp.clip(xp.abs(x), min=1.0), axis=0)}

    record = Field((1,), dtype=dtype), Field((), 0, 1, "int64")
    settings = {"backend": library.name, "device": library.device_name, "max_records": 2}
    report = check_sensitivity(clipped, record, 1, examples=40, **settings)
    assert report.ok, str(report)
    assert check_sensitivity(clipped, record, 0.8, **settings).failures[0].property == CLAIM


@pytest.mark.parametrize("constant", [np.int64(20240101), np.full(9, 6e4, np.float16)])
def test_a_large_constant_in_the_output_hides_no_excess(constant):
    report = check_sensitivity(lambda x: (1.1 * total(x), constant), ROWS, 1, examples=40)
    assert report.failures[0].property == CLAIM


def test_an_allowance_for_rounding_that_swamps_the_bound_is_no_pass():
    report = check_sensitivity(lambda x: 10**9 + 2 * len(x), ROWS, 1, examples=20)
    assert report.verdict == "inconclusive"
    assert "rounding could explain" in report.not_run[CLAIM]


def test_too_few_pairs_or_seconds_are_inconclusive(monkeypatch):
    assert "examples=16" in check_sensitivity(total, ROWS, 1, examples=3).not_run[CLAIM]
    assert "19 times in 20" in check_sensitivity(total, ROWS, 1, examples=16).power
    calls = []
    monkeypatch.setattr("time.monotonic", calls.__len__)  # each call takes a second
    report = check_sensitivity(lambda x: calls.append(x) or total(x), ROWS, 1, seconds=200)
    assert report.verdict == "inconclusive"
    assert "lower examples" in report.not_run[CLAIM]


def test_equal_records_are_tried_at_the_largest_size_first():
    def f(x):
        return 1 // int(len(x) < 1492 or x.min() < x.max())

    report = check_sensitivity(f, (Field((), 0, 1),), 1, max_records=4000, examples=1)
    assert sizes(report.failures[0]) == (1491, 1492)


@pytest.mark.parametrize("allowed", ["allow_nan", "allow_infinity"])
def test_a_field_may_allow_what_is_not_finite(allowed):
    def plain(x):
        return (x / np.maximum(np.abs(x), 1)).sum()

    record = (Field((), **{allowed: True}),)
    assert check_sensitivity(plain, (Field(()),), 1, examples=30).ok
    assert check_sensitivity(lambda x: plain(np.nan_to_num(x)), record, 1, examples=100).ok
    (failure,) = check_sensitivity(plain, record, 1, examples=30).failures
    assert np.isnan(failure.inputs["neighbour"][0]).any() == (allowed == "allow_nan")
    with pytest.raises(AssertionError, match="returned NaN"):
        exec(failure.code, {"implementation": plain})


def test_a_given_pair_may_hold_a_nan():
    pair = ([1.0],), ([1.0, math.nan],)
    report = check_sensitivity(lambda x: 5 * np.isnan(x).sum(), (Field(()),), 1, pair=pair)
    assert report.failures[0].property == CLAIM


def test_a_sparse_tensor_is_read():
    pytest.importorskip("torch")
    settings = {"backend": "torch", "examples": 20}
    report = check_sensitivity(lambda x: x.sum(0).to_sparse(), (Field(4, 0, 1),), 1, **settings)
    assert report.failures[0].found == pytest.approx(2, rel=0.02)


def test_a_registered_pytree_is_read():
    jax = pytest.importorskip("jax")

    class Box:
        def __init__(self, held):
            self.held = held

    jax.tree_util.register_pytree_node(Box, lambda box: ([box.held], None), lambda _, x: Box(*x))
    assert check_sensitivity(lambda x: Box(total(x)), ROWS, 1, examples=20).ok
    assert not check_sensitivity(lambda x: Box(total(x)), ROWS, 0.5, examples=20).safe


def cancel():
    raise asyncio.CancelledError


def on_large(result):
    return lambda x: result() if x.max() > 50 else total(x)


@pytest.mark.parametrize(
    ("f", "reason"),
    [
        (lambda x: 1 // 0, "raised ZeroDivisionError"),
        (on_large(lambda: [][0]), "raised IndexError"),
        (on_large(exit), "raised SystemExit"),
        (on_large(cancel), "raised CancelledError"),
        (on_large(lambda: np.full(4, np.inf)), "returned an infinity"),
        (lambda x: (x / np.linalg.norm(x, axis=1, keepdims=True)).sum(axis=0), "returned NaN"),
        (lambda x: None, "returned no numbers"),
        (lambda x: object(), "returned a object"),
    ],
)
def test_broken_code_gives_a_report(f, reason):
    report = check_sensitivity(f, ROWS, 1, examples=200)
    (failure,) = report.failures
    assert not report.safe
    assert (failure.property, sizes(failure)) == (RETURNS, (1, 2))
    assert reason in failure.reason
    assert json.loads(report.to_json())["failures"][0]["inputs"].keys() == {"batch", "neighbour"}


def test_an_exception_does_not_hide_an_excess():
    report = check_sensitivity(lambda x: x.sum() + 0 / (len(x) - 1), ROWS, 1)
    assert [failure.property for failure in report.failures] == [RETURNS, CLAIM]


def test_a_hang_gives_a_report():
    def hang():
        while True:
            pass

    report = check_sensitivity(on_large(hang), ROWS, 1, timeout=0.2)
    assert "did not return" in report.failures[0].reason
    assert report.failures[0].inputs["neighbour"][0].max() > 50
    assert CLAIM in report.not_run


def test_an_overflow_is_a_fault_on_large_values_and_not_near_the_dtypes_limit():
    unshifted = check_sensitivity(
        lambda x, y: weights_and_bias(x, y, shift=False), LABELLED_ROWS, 1, examples=200
    )
    assert "NaN" in unshifted.failures[0].reason
    squares = check_sensitivity(lambda x: total(x**2), ROWS, 1, examples=500)
    assert squares.ok
    assert not squares.notes


@pytest.mark.parametrize("bound", [1, 1e9])
def test_a_function_with_noise_or_state_is_not_judged(bound):
    counter = itertools.count()
    report = check_sensitivity(lambda x: total(x) + 1e5 * next(counter), ROWS, bound)
    assert [failure.property for failure in report.failures] == ["is_deterministic"]
    assert not report.safe


def test_the_function_may_reuse_its_input_and_its_output():
    out = np.zeros(4)

    def in_place(x, bound):
        out[:] = bound * total(x)
        x[:] = np.nan
        return out

    assert check_sensitivity(lambda x: in_place(x, 1), ROWS, 1, examples=100).ok
    assert check_sensitivity(lambda x: in_place(x, 2), ROWS, 1).failures[0].property == CLAIM


def test_a_failures_code_fails_until_the_fault_is_mended():
    code = check_sensitivity(lambda x: 2 * total(x), ROWS, 1).failures[0].code
    with pytest.raises(AssertionError, match="2 times the bound"):
        exec(code, {"implementation": lambda x: 2 * total(x)})
    exec(code, {"implementation": total})


def test_one_seed_gives_one_report():
    step = FAULTY_STEPS["centred on the batch"]
    assert search(step, seed=3).to_json() == search(step, seed=3).to_json()


def test_a_dtype_that_the_backend_lacks_is_not_run():
    report = check_sensitivity(total, (Field(4, dtype="bfloat16"),), 1)
    assert (report.safe, report.failures, set(report.not_run)) == (False, (), {RETURNS, CLAIM})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"f": 3}, "must be a function"),
        ({"record": ()}, "tuple of one Field or more"),
        ({"record": [(4,)]}, "tuple of one Field or more"),
        ({"bound": -1}, "bound"),
        ({"bound": math.nan}, "bound"),
        ({"norm": 0.5}, "norm"),
        ({"neighbours": "swap"}, "'add_remove' or 'replace'"),
        ({"backend": "cupy"}, "backend"),
        ({"min_records": 4, "max_records": 4}, "max_records"),
        ({"pair": ([np.ones((1, 4))], [np.zeros((2, 4))])}, "but for one added record"),
        ({"pair": ([np.ones((2, 4))], [np.ones((2, 4))])}, "but for one added record"),
        ({"pair": ([np.ones((0, 4))], [np.ones((0, 4))])}, "but for one added record"),
        ({"pair": ([np.ones((1, 4))], [np.ones((3, 4))])}, "but for one added record"),
        ({"pair": ([np.ones((1, 3))], [np.ones((2, 3))])}, "an array for each field"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        check_sensitivity(**{"f": total, "record": ROWS, "bound": 1, **change})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("wide",), "shape"),
        (((0,),), "shape"),
        (((2**12, 2**12),), "at most"),
        (((), 2, 1), "no float32 lies between"),
        (((), 0.2, 0.8, "int64"), "no int64 lies between"),
        (((2,), [0, 0, 0]), "low"),
        (((), 0, math.nan), "high"),
        (((), 0, 1, "complex64"), "dtype"),
        (((), 0, 1, "int64", True), "allow_nan needs a float"),
    ],
)
def test_a_bad_field_is_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Field(*arguments)
