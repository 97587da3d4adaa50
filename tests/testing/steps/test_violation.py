import itertools
import json
import math
from functools import partial

import numpy as np
import pytest
from array_api_compat import array_namespace

from refimpl.accounting import calibrate_mu
from refimpl.testing import Field, audit, find_violation
from refimpl.testing.steps import violation
from refimpl.testing.steps.betting import Claim, Tally
from refimpl.testing.steps.distinguisher import learn_scorer
from refimpl.testing.steps.outputs import paired, read_output, tabulate
from tests.testing.steps.planted import FAULTY_MECHANISMS, SOUND_MECHANISMS, UNIT
from tests.testing.steps.published import BROKEN, SCALED, SOUND

CLAIM, RETURNS = "keeps_epsilon_and_delta", "returns_an_output"
SEEDS = range(3)
UNTIMED = {"seconds": 1e6}


def search(mechanism, seed=0, **settings):
    f = partial(mechanism.f, np.random.default_rng(seed))
    settings = {"runs": mechanism.runs, "seed": seed} | mechanism.settings | UNTIMED | settings
    return find_violation(f, mechanism.record, 1, mechanism.delta, **settings)


@pytest.mark.thorough(seed=SEEDS[1:])
@pytest.mark.thorough(name=[name for name, m in FAULTY_MECHANISMS.items() if m.runs > 30_000])
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", FAULTY_MECHANISMS)
def test_a_planted_fault_is_found(name, seed):
    report = search(FAULTY_MECHANISMS[name], seed)
    assert not report.safe
    (failure,) = report.failures
    assert failure.property == CLAIM
    assert failure.found > failure.expected


@pytest.mark.thorough(seed=SEEDS[1:])
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", SOUND_MECHANISMS)
def test_a_private_mechanism_passes(name, seed):
    report = search(SOUND_MECHANISMS[name], seed, runs=200_000 if seed else 2000)
    assert not report.failures, report
    assert report.verdict == "inconclusive" or seed
    assert report.false_alarm_rate == 1e-6


QUICK = "sparse vector 5: no noise on the queries", "noisy max, exponential: it tells the value"


@pytest.mark.thorough(name=[n for n in SOUND | BROKEN if n not in QUICK and "wrong" not in n])
@pytest.mark.parametrize("name", SOUND | BROKEN)
def test_the_literatures_mechanisms_are_judged_with_no_pair_given(name):
    assert search((SOUND | BROKEN)[name]).verdict == ("safe" if name in SOUND else "unsafe")


@pytest.mark.thorough(runs=[500_000])
@pytest.mark.parametrize("runs", [20_000, 500_000])
@pytest.mark.parametrize("name", SCALED)
def test_half_the_noise_is_never_safe_and_all_of_it_is_once_the_runs_suffice(name, runs):
    def scaled(share):
        mechanism = SCALED[name]._replace(
            f=lambda rng, *x, size: SCALED[name].f(rng, share, *x, size)
        )
        return search(mechanism, runs=runs, draws="many")

    assert scaled(0.5).verdict in ["unsafe", "inconclusive"][: 1 + (runs == 20_000)]
    if runs > 20_000 or name == "Laplace sum":
        assert "19 times in 20" in (report := scaled(1)).power
        assert report.ok


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("epsilon", "delta", "width", "moved"),
    [
        (1, 0, 1, 1),
        (0.2, 0, 1, 1),
        (4, 0, 1, 1),
        (1, 0, 5, 5),
        (1, 0.05, 1, 1),
        (3, 1e-3, 100, 100),
    ],
)
def test_the_runs_that_a_report_asks_for_convict_half_the_noise(epsilon, delta, width, moved):
    rng = np.random.default_rng(0)
    each = calibrate_mu(epsilon, delta) / moved**0.5 if delta else epsilon / moved
    shift, law = each * (np.arange(width) < moved), rng.normal if delta else rng.laplace

    def found(share, runs):
        def release(bit, size):
            return bit * shift + share * law(size=(size, width))

        settings = {"epsilon": epsilon, "delta": delta, "confidence": 1 - 1e-9, "draws": "many"}
        return audit(release, 0, 1, runs=runs, **settings)

    runs = next(n for n in (int(1.2**k) for k in range(30, 80, 1)) if found(1, n).safe)
    assert sum(found(0.5, runs).verdict == "unsafe" for _ in range(20)) >= 18


@pytest.mark.thorough
def test_a_rare_joint_event_in_outputs_of_varying_length_is_found():
    mechanism = BROKEN["sparse vector 3: it tells the noisy answer"]
    pair = ([[0] * 10],), ([[0] * 10, [1] * 10],)
    assert search(mechanism, pair=pair).verdict == "unsafe"


def test_a_joint_event_of_text_and_numbers_is_found():
    rng = np.random.default_rng(0)

    def f(x):  # alone, neither output says anything
        side = rng.integers(2)
        return {
            "side": ["left", "right"][side],
            "n": (2 * side - 1) * (4 * x.sum() - 2) + rng.laplace(),
        }

    assert find_violation(f, UNIT, 1, 0, pair=(([0],), ([0, 1],)), **UNTIMED).verdict == "unsafe"


@pytest.mark.parametrize("neighbours", ["add_remove", "replace"])
def test_a_sum_that_overflows_at_one_size_is_found(neighbours):
    rng = np.random.default_rng(0)

    def f(x):  # it wraps round at 43 records of 3
        return int(x.sum(dtype=np.int8)) + rng.laplace(scale=3)

    record = (Field((), 0, 3, "int8"),)
    report = find_violation(f, record, 1, 0, neighbours=neighbours, runs=20_000, **UNTIMED)
    assert report.failures[0].property == CLAIM


@pytest.mark.thorough
def test_a_key_that_is_released_too_often_for_delta_is_found():
    rng = np.random.default_rng(0)

    def counts(y, size):  # a key that one record holds is released once in 800 runs
        exact = np.bincount(y, minlength=8)
        noisy = exact + rng.laplace(size=(size, 8))
        return np.where((exact > 0) & (noisy > 7), noisy, 0)

    assert find_violation(counts, (Field((), 0, 7, "int64"),), 1, 1e-5, **UNTIMED).failures


def test_runs_that_depend_on_each_other_get_no_verdict():
    rng, weights = np.random.default_rng(0), np.zeros(1)

    def step(x):  # far too little noise, which the drift of the weights hides
        weights[:] -= x.sum() + rng.laplace(scale=0.1)
        return weights

    def shared(x, size):  # each draw alone is private
        return np.full(size, x.sum() + rng.laplace())

    for f in (step, shared):
        assert "not independent" in find_violation(f, UNIT, 1, 0, runs=20_000).not_run[CLAIM]
    found = audit(step, np.zeros(1), np.ones(2), runs=3000, epsilon=1, delta=0)
    assert (found.verdict, "not independent" in found.reason) == ("inconclusive", True)


@pytest.mark.thorough
def test_a_jitted_step_that_takes_its_key_first_is_mapped_unasked():
    jax = pytest.importorskip("jax")
    step = jax.jit(lambda key, x: x.sum() + 0.3 * jax.random.laplace(key))
    report = find_violation(step, UNIT, 1, 0, backend="jax", max_records=2, **UNTIMED)
    assert "draws='mapped'" in report.failures[0].code


def test_a_field_may_be_named_key():
    assert find_violation(lambda key: key.sum(), UNIT, 1, 0, **UNTIMED).verdict == "unsafe"


def test_delta_is_tested_too():
    def verdict(delta):
        rng = np.random.default_rng(0)

        def f(x, size):
            return np.where(rng.random(size) < 0.01, len(x), -1)

        return find_violation(f, UNIT, 1, delta, runs=100_000, draws="many", **UNTIMED).verdict

    assert (verdict(1e-3), verdict(0.011)) == ("unsafe", "safe")


def test_the_clock_can_only_make_it_inconclusive(monkeypatch):
    def timed(pace, seconds):
        ticks = itertools.count()
        monkeypatch.setattr("time.monotonic", lambda: pace * next(ticks))
        return search(SOUND_MECHANISMS["Laplace"], runs=20_000, seconds=seconds, timeout=1e9)

    assert str(timed(1e-9, 60)) == str(report := timed(1e-3, 60))
    assert report.verdict == "safe"
    assert "time ran out" in timed(1e-3, 15).not_run[CLAIM]


@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_a_step_is_mapped_over_runs_unless_its_noise_comes_from_elsewhere(backend):
    library, rng = pytest.importorskip(backend), np.random.default_rng(0)

    def mapped(noise):
        settings = {"backend": backend, "draws": "mapped", "max_records": 2, "runs": 20_000}
        record = (Field((), 0, 1),)
        return find_violation(
            lambda x, key=None: [x.sum() + noise(key)], record, 1, 0.05, **settings, **UNTIMED
        )

    def normal(key):
        return library.randn(()) if key is None else library.random.normal(key)

    assert mapped(lambda key: 1.4 * normal(key)).verdict == "safe"
    assert mapped(lambda key: 0.5 * normal(key)).verdict == "unsafe"
    assert "something other than" in mapped(lambda key: normal(key) + rng.normal()).not_run[CLAIM]


@pytest.mark.parametrize("f", [lambda x: 0.0, lambda x, size: np.zeros(size + 1)])
def test_a_mechanism_that_does_not_return_many_draws_is_not_judged(f):
    report = find_violation(f, UNIT, 1, 0, draws="many")
    assert (report.verdict, report.failures) == ("inconclusive", ())


@pytest.mark.thorough
def test_false_alarms_are_no_more_frequent_than_stated(monkeypatch):
    """Randomised response meets its ε exactly, so every bet on it is a fair one."""
    monkeypatch.setattr(violation._Privacy, "false_alarm_rate", 2.2)
    tight, pair = SOUND_MECHANISMS["randomised response"], ([[True]], [[False]])
    alarms = [bool(search(tight, seed, runs=1000, pair=pair).failures) for seed in range(50)]
    assert np.mean(alarms) <= 0.2  # the share of the first bet


@pytest.mark.parametrize(("epsilon", "delta"), [(0, 0), (1, 0), (0.1, 0.3), (5, 1e-5), (1e4, 0)])
def test_no_stake_gains_on_average_while_the_claim_holds(epsilon, delta):
    claim = Claim(epsilon, delta)
    for past in ([[1] * 30, [0] * 30], [[1, 1, 0] * 10, [1, 0, 0] * 10]):

        def wealth(*new, past=past):
            tally = Tally(np.array(past, float)[..., None])
            before = claim.winnings(tally)
            tally.add(np.array(new, float)[:, None, None])
            return math.exp(claim.winnings(tally) - before)

        factors = np.array([[wealth(x, y) for y in (0, 1)] for x in (0, 1)])
        for q in (0, 1e-3, 0.2, 0.9, 1):
            p = min(claim.ratio * q + delta, 1 - max(1 - q - delta, 0) / claim.ratio)
            assert [1 - p, p] @ factors @ [1 - q, q] <= 1 + 1e-9


@pytest.mark.thorough(size=[40])
@pytest.mark.parametrize(
    ("name", "size"), [("half the Laplace noise", 2), ("less noise on large batches", 40)]
)
def test_the_pair_is_shrunk_and_shows_the_fault_again(name, size):
    mechanism = FAULTY_MECHANISMS[name]
    batch, neighbour = search(mechanism).failures[0].inputs.values()
    assert (len(batch[0]), len(neighbour[0])) == (size - 1, size)
    assert not search(mechanism, 1, pair=(batch, neighbour)).safe


def test_a_failures_code_runs():
    report = find_violation(np.sum, UNIT, 1, 0, runs=5000)
    assert json.loads(report.to_json())["safe"] is False
    with pytest.raises(AssertionError, match="does not allow"):
        exec(report.failures[0].code.replace("from numpy import", "# "), {"implementation": np.sum})


@pytest.mark.thorough(library=["jax cpu"])
def test_each_library_gets_its_own_arrays(library):
    def exact(x):
        assert type(x) is type(library.array([0.0]))
        return [array_namespace(x).sum(x)]

    settings = {"backend": library.name, "device": library.device_name, "max_records": 2}
    report = find_violation(exact, UNIT, 1, 0, runs=600, **settings, **UNTIMED)
    assert report.failures[0].property == CLAIM


@pytest.mark.parametrize(
    ("f", "reason"),
    [
        (lambda x: 1 // 0, "raised ZeroDivisionError"),
        (lambda x: [0.0][len(x) > 20], "raised IndexError"),
        (lambda x: [0.0][int((x > 0.5).sum() > 40 and len(x) == 65)], "raised IndexError"),
        (lambda x: None, "no finite number"),
        (lambda x: math.nan, "no finite number"),
        (lambda x: object(), "returned a object"),
    ],
)
def test_broken_code_gives_a_report(f, reason):
    report = find_violation(f, UNIT, 1, 0, runs=3000, **UNTIMED)
    (failure,) = report.failures
    assert (report.safe, failure.property, set(report.not_run)) == (False, RETURNS, {CLAIM})
    assert reason in failure.reason
    if "raised" in reason:
        with pytest.raises((ZeroDivisionError, IndexError)):
            [f(*batch) for batch in failure.inputs.values()]


@pytest.mark.parametrize("answer", [{}, [], "withheld"])
def test_a_mechanism_may_withhold_everything(answer):
    assert find_violation(lambda x: answer, UNIT, 1, 0, runs=20_000, **UNTIMED).ok


@pytest.mark.parametrize("output", [[0.5], [0.5, math.nan]])
def test_a_runs_score_does_not_depend_on_the_other_runs(output):
    """Else the bet's event would not be fixed before the run."""

    def sample(*outputs):
        read = [read_output(np.array(each), set()) for each in outputs]
        return paired(tabulate(read[::2]), tabulate(read[1::2]))

    scorer = learn_scorer(sample(*[[0, 0, 0.25], output, [0, 0, 0.25], [0, 0, 0.5]] * 20))
    alone, beside_a_wider_one = (scorer(sample(output, other))[0] for other in ([0], [0] * 3))
    np.testing.assert_array_equal(alone, beside_a_wider_one)


def test_a_hang_gives_a_report():
    def hang(x):
        while len(x) > 3:
            pass
        return 0.0

    report = find_violation(hang, UNIT, 1, 0, timeout=0.2)
    assert not report.safe
    assert "did not return" in report.failures[0].reason


def test_the_search_keeps_to_its_runs_and_its_seconds(monkeypatch):
    calls, rng = [], np.random.default_rng(0)

    def noise(x):
        calls.append(len(x))
        return rng.normal()

    assert find_violation(noise, UNIT, 1, 0, runs=20_000, **UNTIMED).ok
    assert 19_000 < len(calls) <= 20_000
    assert set(calls) >= set(range(1, 9))
    assert max(calls) >= 64
    calls.clear()
    monkeypatch.setattr("time.monotonic", lambda: 0.02 * len(calls))  # a slow mechanism
    assert "runs=21_000" in find_violation(noise, UNIT, 1, 0).not_run[CLAIM]
    assert 50 < 0.02 * len(calls) <= 60.1


def test_a_glaring_fault_takes_few_runs(monkeypatch):
    calls, rng = [], np.random.default_rng(0)

    def slow(x):
        calls.append(len(x))
        return rng.normal(size=3) * (1 + 100 * (x == 0).all())

    monkeypatch.setattr("time.monotonic", lambda: 0.1 * len(calls))
    assert find_violation(slow, UNIT, 1, 0, neighbours="replace").failures[0].property == CLAIM


def test_batches_on_which_the_mechanism_crawls_do_not_take_all_the_time(monkeypatch):
    spent, rng = [0.0], np.random.default_rng(0)

    def diverging(x):
        spent[0] += 1.0 if len(x) == 1 else 0.002
        return x.sum() + rng.laplace(scale=0.3)

    monkeypatch.setattr("time.monotonic", lambda: spent[0])
    report = find_violation(diverging, UNIT, 1, 0, neighbours="replace")
    assert report.failures[0].property == CLAIM


def test_a_search_that_could_not_have_failed_says_so():
    report = find_violation(np.sum, UNIT, 20, 0, runs=2000, **UNTIMED)
    assert (report.verdict, report.ok) == ("inconclusive", False)
    assert "ruling out half the noise takes" in repr(report).splitlines()[0]
    assert CLAIM in find_violation(np.sum, UNIT, 1, 0, seconds=1e-9).not_run


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mechanism": None}, "must be a function"),
        ({"epsilon": -1}, "epsilon"),
        ({"delta": 1}, "delta"),
        ({"seconds": 0}, "seconds"),
        ({"runs": 10}, "runs"),
        ({"draws": 5}, "draws"),
        ({"draws": "mapped"}, "needs backend"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        find_violation(**{"mechanism": np.sum, "record": UNIT, "epsilon": 1, "delta": 0, **change})
