"""The codebook's guarantee, from the sampler that runs, and its estimates' bias and coverage.

A draw is a function of one uniform integer, its ticket. So the exact output distribution is found
by handing the mechanism chosen tickets, and counting those that lead to each codeword.
"""

import itertools
from fractions import Fraction
from unittest import mock

import mpmath
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import refimpl
from refimpl.algorithms import codebook as response
from refimpl.algorithms.codebook import top_columns
from refimpl.dispatch import to_host
from refimpl.encoder import codebook_noise
from refimpl.encoder.codebook_file import Codebook
from refimpl.encoder.codebook_noise import with_codebook
from refimpl.testing import Field, audit, find_violation

WIDTH = 3
EXTREMES = [0.0, -0.0, 1.0, -1.0, 0.5, 2.0**-149, float(np.finfo("float32").max), -(2.0**127)]
EPSILONS = st.sampled_from([5e-324, 1e-17, 1e-9, 8.0, 40.0, 44.0, 710.0, 1e308]) | st.floats(
    0.01, 50
)


def matrices(rows):
    return arrays.arrays("float32", (rows, WIDTH), elements=st.sampled_from(EXTREMES))


def with_k(directions, k, epsilon, seed=None):
    """As from a host's file, whose similarities lead to this k unless ε is nearly 0."""
    directions = np.array(directions, np.float32)
    ranks = np.where(np.arange(len(directions)) < k, np.linspace(0, 1, len(directions)), 0.0)
    ranks[k:] = -1
    codebook = Codebook(directions, directions, ranks, 1.0)
    return with_codebook(refimpl.CodebookNoise(epsilon, seed=seed), codebook)


class Tickets:
    """Stands in for the generator, and notes how many tickets the sampler draws among."""

    def __init__(self, noise, array=np.asarray):
        self.noise, self.array = noise, array
        self.outputs(np.zeros((1, WIDTH), np.float32), [0])

    def integers(self, total, size, dtype):
        self.total = total
        return np.array(self.tickets, dtype).reshape(size)

    def outputs(self, rows, tickets):
        self.tickets = tickets
        with mock.patch.object(codebook_noise, "next_generator", return_value=self):
            return to_host(self.noise.choose(self.array(rows)))

    def count_all(self, row):
        chosen = self.outputs(np.tile(row, (self.total, 1)), range(self.total))
        return np.bincount(chosen, minlength=len(self.noise.codewords_)).tolist()

    def count_runs(self):
        """The first ticket of each draw. Draws rise with the ticket, so bisection finds them."""
        size, k = len(self.noise.codewords_), self.noise.n_nearest
        with mock.patch.object(response, "draw", wraps=response.draw) as spy:
            self.outputs(np.zeros((1, WIDTH), np.float32), [0])
        odds, wanted = spy.call_args.args[0], np.arange(size + k)
        low, high = np.zeros(size + k, object), np.full(size + k, self.total, object)
        while (open_ := low < high).any():
            self.tickets = middle = np.minimum((low + high) // 2, self.total - 1)
            below = response.draw(odds, (size + k,), self) < wanted
            low = np.where(open_ & below, middle + 1, low)
            high = np.where(open_ & ~below, middle, high)
        runs = itertools.pairwise([*low, self.total])
        return [(start, end) for start, end in runs if end > start]

    def count(self, row, runs):
        rows = np.tile(row, (len(runs), 1))
        first = self.outputs(rows, [start for start, _ in runs])
        assert (first == self.outputs(rows, [end - 1 for _, end in runs])).all()
        counts = [0] * len(self.noise.codewords_)
        for codeword, (start, end) in zip(first, runs, strict=True):
            counts[codeword] += end - start
        return counts


def worst_ratio(tables):
    return max(Fraction(max(column), min(column)) for column in zip(*tables, strict=True))


def is_within(ratio, epsilon):
    with mpmath.workdps(400):
        return mpmath.log(mpmath.mpf(ratio.numerator) / ratio.denominator) <= epsilon


@given(st.integers(2, 20).flatmap(matrices), st.integers(1, 20), EPSILONS, matrices(4))
@example(np.ones((19, WIDTH)), 18, 8.0, np.zeros((4, WIDTH), "float32"))
def test_no_two_inputs_differ_by_more_than_exp_epsilon(directions, k, epsilon, rows):
    tickets = Tickets(with_k(directions, k, epsilon))
    runs = tickets.count_runs()
    tables = [tickets.count(row, runs) for row in rows]
    assert {sum(table) for table in tables} == {tickets.total}
    # Over every input that there could be, not only these: each has the same weights, reordered.
    assert len({tuple(sorted(table)) for table in tables}) == 1
    ratio = Fraction(max(tables[0]), min(tables[0]))
    assert worst_ratio(tables) <= ratio
    assert is_within(ratio, epsilon)
    assert not 1e-9 <= epsilon <= 40 or not is_within(ratio, epsilon * (1 - 1e-6))


@pytest.mark.thorough(k=[1, 8])
@pytest.mark.parametrize(("size", "k"), [(2, 1), (13, 3), (9, 8)])
def test_every_ticket_counted_gives_the_same_bound_on_each_library(library, size, k, monkeypatch):
    """With few tickets none is skipped, so this assumes nothing of how they are laid out."""
    monkeypatch.setattr(response, "MOST_TICKETS", 1500)
    rng = np.random.default_rng(size)
    directions = rng.normal(size=(size, WIDTH))
    tickets = Tickets(with_k(directions, k, 2.0), library.array)
    assert tickets.noise.n_nearest == k
    rows = np.float32([*directions[:2], -directions[0], [0, 0, 0], [3e38, -3e38, 3e38]])
    tables = [tickets.count_all(row) for row in rows]
    assert is_within(worst_ratio(tables), 2.0)
    assert not is_within(worst_ratio(tables), 1.95)
    likely = np.flatnonzero(np.array(tables[0]) == max(tables[0]))
    assert set(likely) == set(np.argsort(-directions @ directions[0])[:k])


@given(st.data(), st.integers(2, 150))
def test_the_top_columns_are_distinct_and_the_highest(data, size):
    k = data.draw(st.integers(1, size))
    elements = st.sampled_from([np.nan, np.inf, -np.inf, 0.0]) | st.floats(-9, 9, width=16)
    scores = data.draw(arrays.arrays("float32", (3, size), elements=elements))
    for row, columns in zip(scores, top_columns(scores, k), strict=True):
        assert len(set(columns)) == k
        assert np.isnan(row).any() or row[columns].tolist() == sorted(row, reverse=True)[:k]


@pytest.mark.parametrize("k", [1, 3])
def test_one_seed_gives_one_result_in_the_callers_type(library, k):
    rng = np.random.default_rng(0)
    directions, x = rng.normal(size=(14, WIDTH)), rng.normal(size=(2, 20, WIDTH))
    for dtype in library.floats if k == 1 else library.floats[:1]:
        rows = library.array(x, dtype)
        numbers = with_k(directions, k, 2.0, seed=1).choose(library.host(rows))
        sent = with_k(directions, k, 2.0, seed=1)(rows)
        assert (type(sent), sent.dtype, sent.device) == (type(rows), rows.dtype, rows.device)
        expected = library.array(np.float32(directions)[numbers], dtype)
        assert (library.host(sent) == library.host(expected)).all()
        found = with_k(directions, k, 2.0).estimate_shares(sent, 2.0).value
        assert (found == with_k(directions, k, 2.0).estimate_shares(numbers, 2.0).value).all()


def keeps_the_nearest_twice(scores, k):
    return np.repeat(scores.argmax(axis=1, keepdims=True), k, axis=1)


def spends_double(epsilon, size, k, odds_at=response.odds_at):
    return odds_at(2 * epsilon, size, k)


FAULTS = {
    "none": (response, "top_columns", top_columns),
    "repeated codeword": (response, "top_columns", keeps_the_nearest_twice),
    "double epsilon": (response, "odds_at", spends_double),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_oracle_finds_a_violation_only_in_a_faulty_codebook(fault, monkeypatch):
    monkeypatch.setattr(*FAULTS[fault])
    directions = np.concatenate([np.eye(WIDTH), -np.eye(WIDTH)])
    noise = with_k(directions, 3, 1.0, seed=0)
    # The audit takes one run at a time, and a batch's rows are independent runs.
    runs = [iter(noise(np.tile(sign * np.arange(1.0, 4), (6000, 1)))) for sign in (1, -1)]
    found = audit(next, *runs, runs=6000, delta=0, confidence=0.999).epsilon
    assert 0.7 < found <= 1 if fault == "none" else found > 1


@pytest.mark.thorough(fault=["repeated codeword"])
@pytest.mark.parametrize("fault", FAULTS)
def test_the_search_finds_a_violation_only_in_a_faulty_codebook(fault, monkeypatch):
    monkeypatch.setattr(*FAULTS[fault])
    noise = with_k(np.concatenate([np.eye(WIDTH), -np.eye(WIDTH)]), 3, 1.0, seed=0)
    runs = 2500 if fault == "none" else 40_000
    report = find_violation(
        noise, (Field((WIDTH,)),), 1.0, 0, neighbours="replace", max_records=1, runs=runs
    )
    assert (report.verdict == "unsafe") == (fault != "none"), report
    assert ("keeps_epsilon_and_delta" in str(report.failures)) == (fault != "none")


def population(k, epsilon, count):
    """A codebook, inputs with uneven shares, and each input's 1/k for its nearest codewords."""
    rng = np.random.default_rng(k)
    directions, x = rng.normal(size=(12, WIDTH)), np.float32(rng.normal(0.8, size=(count, WIDTH)))
    noise = with_k(directions, k, epsilon, seed=0)
    assert noise.n_nearest == k
    ranks = np.argsort(np.argsort(-x @ directions.T))
    return noise, x, (ranks < k) / k


GROUPS = {"codewords": np.arange(12), "classes": np.repeat([0, 1, 2], [1, 4, 7])}


@pytest.mark.parametrize("k", [1, 4, 11])
@pytest.mark.parametrize("groups", GROUPS.values(), ids=list(GROUPS))
def test_over_all_tickets_the_estimates_are_exactly_the_shares(k, groups, monkeypatch):
    monkeypatch.setattr(response, "MOST_TICKETS", 400)
    noise, x, shares = population(k, 1.5, 7)
    tickets = Tickets(noise)
    sent = tickets.outputs(np.repeat(x, tickets.total, axis=0), [*range(tickets.total)] * len(x))
    found = noise.estimate_shares(sent, 1.5, classes=groups).value
    np.testing.assert_allclose(found, np.bincount(groups, shares.mean(axis=0)), atol=1e-12)


@pytest.mark.parametrize(("k", "epsilon"), [(1, 1.0), (1, 7.0), (4, 3.0)])
@pytest.mark.parametrize("groups", GROUPS.values(), ids=list(GROUPS))
def test_the_intervals_cover_at_their_confidence(k, epsilon, groups):
    noise, x, shares = population(k, epsilon, 400)
    truth, repeats = np.bincount(groups, shares.mean(axis=0)), 400
    drawn = np.random.default_rng(0).integers(len(x), size=(repeats, len(x)))
    same, new = (
        [noise.estimate_shares(sent, epsilon, classes=groups, confidence=0.9) for sent in batches]
        for batches in (noise.choose(np.tile(x, (repeats, 1, 1))), noise.choose(x[drawn]))
    )
    own = np.mean([(s.low <= truth) & (truth <= s.high) for s in same], axis=0)
    wide = np.mean(
        [(s.population_low <= truth) & (truth <= s.population_high) for s in new], axis=0
    )
    assert min(own.min(), wide.min()) > 0.86
    assert max(own.min(), wide.min()) < 0.98  # and they are not needlessly wide
    spread = np.std([s.value for s in same], axis=0)
    stated = np.sqrt(np.mean([s.standard_error**2 for s in same], axis=0))
    assert (stated > 0.8 * spread).all()
    assert (stated < 1.3 * spread).all()
