"""`private_score`: one pass over the rows, and then the releases of `score_tables.py`."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from scipy.special import ndtri
from sklearn.utils.validation import check_is_fitted

from refimpl import checks
from refimpl.accounting import Budget, gaussian_epsilon
from refimpl.accounting.budget import check_budget
from refimpl.accounting.charges import check_unit, noting_charges
from refimpl.dispatch import Array, to_host
from refimpl.inputs import ids
from refimpl.inputs.batches import Batch
from refimpl.inputs.labels import class_indices
from refimpl.linear.estimator import LinearClassifier, head_of, is_multilabel
from refimpl.mechanisms.keys import key_on_stream, require_eager
from refimpl.mechanisms.releases import Accountant
from refimpl.training.delta import CountingAccountant, Target, default_delta
from refimpl.training.embedded import rows_to_score
from refimpl.training.noise_source import NoiseSource, arrange_payment
from refimpl.training.report import THRESHOLDS, PrivateScore
from refimpl.training.score_tables import Outcomes, Scoring
from refimpl_common import chunks

MAX_THRESHOLDS = 100
_FIRST_STREAM = 2**31
"""Past every fit's, so that a fit and an evaluation with one seed share no noise."""
_GAP_STEPS = 2**12
_WIDEST_GAP = 29
"""A class whose logit is this far behind the best has a probability that rounds to 0."""

Judge: TypeAlias = Callable[[Batch, int], tuple[Array, ...]]
"""From a batch and the number of its first row, its part of the `Outcomes`."""


class PrivateScoreMixin(LinearClassifier):
    """Gives `PrivateClassifier` its `private_score`."""

    def private_score(
        self,
        X: Any,
        y: Any = None,
        groups: Any = None,
        *,
        epsilon: float,
        delta: float | None = None,
        unit: str | None = None,
        budget: Budget | None = None,
        thresholds: Iterable[float] = THRESHOLDS,
        confidence: float = 0.95,
        random_state: int | None = None,
    ) -> PrivateScore:
        """Measure the model on private rows, under (epsilon, delta)-differential privacy for them.

        It computes on the host, whatever the type of `X`. If it raises on bad input, no budget
        is spent.

        Parameters
        ----------
        X, y
            Rows and their labels, or batches, as for `fit`. They are read once, so an iterator
            will do.
        groups
            A person's id for each row. The guarantee then covers all of a person's rows together,
            and each person counts once in each figure.
        epsilon, delta
            The guarantee of all the figures together. By default `delta` is the estimator's, or
            less if the noisy count of these people asks for it, as in a fit.
        unit
            "row" or "group". By default it is the estimator's, and a model that was fitted with
            groups needs them here too.
        budget
            A `Budget` that pays for the figures, or refuses them. By default the estimator's.
        thresholds
            Probabilities at which to give coverage and precision, and with two classes the second
            one's precision and recall. Each one adds a little noise to the others.
        confidence
            The probability that any one interval holds its figure.
        random_state
            An integer repeats a run. Whoever knows or guesses it can subtract the noise.

        Returns
        -------
        PrivateScore
            Accuracy and more, each an `Estimate`. With two classes it has AUC and calibration.

        Examples
        --------
        >>> import refimpl
        >>> from sklearn.datasets import load_digits
        >>> X, y = load_digits(return_X_y=True)
        >>> budget = refimpl.Budget(epsilon=4.0, delta=1e-5)
        >>> model = refimpl.PrivateClassifier(3.0, classes=range(10), budget=budget)
        >>> score = model.fit(X[::2], y[::2]).private_score(X[1::2], y[1::2], epsilon=1.0)
        >>> score.accuracy.high > 0.75, round(budget.spent, 1)
        (True, 3.2)
        """
        check_is_fitted(self)
        cuts, several = _checked_thresholds(thresholds), is_multilabel(self)
        head = ExactHead(to_host(self.coef_), to_host(self.intercept_), several)

        def judge(batch: Batch, first_row: int) -> tuple[Array, ...]:
            if several:
                labels = self._labels(batch.y, batch.x, first_row, y)
            elif batch.y.ndim != 1:
                raise ValueError(f"y should be a 1d array of labels, not {batch.y.shape}")
            else:
                labels = class_indices(batch.y, self.classes_, first_row)
            return labels, *head(to_host(batch.x))

        def figures(outcomes: Outcomes, accountant: Accountant, z: float) -> dict[str, Any]:
            scoring = Scoring(outcomes, self.classes_.tolist(), accountant, z)
            by_count = scoring.of_two_classes if len(self.classes_) == 2 else scoring.of_classes
            return scoring.of_labels() if several else by_count(cuts)

        terms = Terms(epsilon, delta, unit, budget, confidence, random_state)
        with noting_charges():
            return PrivateScore(**evaluate(self, Batch(X, y, groups), terms, judge, figures))


class Terms(NamedTuple):
    """The arguments that every `private_score` takes, unchecked."""

    epsilon: float
    delta: float | None
    unit: str | None
    budget: Budget | None
    confidence: float
    random_state: int | None


def evaluate(
    model: Any,
    given: Batch,
    terms: Terms,
    judge: Judge,
    figures: Callable[[Outcomes, Accountant, float], dict[str, Any]],
) -> dict[str, Any]:
    """The fields of a score. Call it inside `noting_charges`."""
    require_eager()
    epsilon, delta, unit, budget, confidence, seed = terms
    confidence = checks.probability("confidence", confidence)
    seed = None if seed is None else checks.integer("random_state", seed, 0)
    check_unit(unit)
    check_budget(budget := model.budget if budget is None else budget)
    usual = model.delta or min(default_delta(budget), model.privacy_report_.delta)
    target = Target(epsilon, usual if delta is None else delta, is_default=delta is None)

    payment = arrange_payment(budget, "evaluation", target, seed)
    outcomes = _outcomes(model, given, unit, judge)
    unit = "row" if outcomes.people is None else "group"
    payment.declare_unit(unit)
    noise = NoiseSource(key_on_stream(seed, _FIRST_STREAM), payment)
    accountant = CountingAccountant(target, noise)
    return {
        **figures(outcomes, accountant, float(-ndtri((1 - confidence) / 2))),
        "confidence": confidence,
        "epsilon": gaussian_epsilon(accountant.target.mu, accountant.target.delta),
        "delta": float(accountant.target.delta),
        "unit": unit,
        "seeded": seed is not None,
        "releases": tuple(accountant.releases),
    }


def _outcomes(model: Any, given: Batch, unit: str | None, judge: Judge) -> Outcomes:
    """The one pass over the rows. It checks them all, before there is any noise."""
    head = head_of(model)
    reader = rows_to_score(head, given, unit=unit or model.unit, numeric=head.classes is None)
    parts: list[tuple[Array, ...]] = []
    people: list[Array] = []
    numbers: dict[Any, int] = {}
    for first_row, batch in reader:
        if unit is None and model.privacy_report_.unit == "group" and batch.groups is None:
            raise ValueError(
                "the model was fitted with groups, so unit='group' needs groups here too; pass "
                "those of the evaluated rows, or unit='row' if each row is another person's"
            )
        parts.append(judge(batch, first_row))
        if batch.groups is not None:
            own = [numbers.setdefault(name, len(numbers)) for name in batch.groups.tolist()]
            people.append(np.array(own, np.int64))
    if not parts:
        raise ValueError("X has no rows")
    if aliases := ids.aliases(numbers):
        firsts = [numbers[aliases.get(name, name)] for name in numbers]
        merged = np.unique(firsts, return_inverse=True)[1]
        people = [merged[part] for part in people]
    labels, best, confidence = map(np.concatenate, zip(*parts, strict=True))
    return Outcomes(labels, best, confidence, np.concatenate(people) if people else None)


class ExactHead:
    """A linear head on unit rows, whose answer for a row depends on no other, even in its last bit.

    A library orders a float product's additions by the shape of the block and a row's place in it.
    One more person would then shift everyone's rounding, and could flip any number of near ties.
    Here rows and weights are rounded to integers so short that float64 adds their products
    exactly. What follows is IEEE arithmetic on single numbers, and a table in place of exp.
    """

    def __init__(self, coef: Array, intercept: Array, multilabel: bool = False) -> None:
        self._multilabel = multilabel
        self._largest = 2.0 ** ((53 - coef.shape[1].bit_length()) // 2)
        self._coef, self._steps = self._rounded(coef)
        self._intercept = intercept.astype(np.float64)

    def __call__(self, x: Array) -> tuple[Array, Array]:
        """Each row's likeliest class, as an index, and its probability. Or else its labels."""
        size = chunks.block_rows(max(self._coef.shape), scale=1 / 2)  # in float64
        blocks = [self._block(x[span]) for span in chunks.spans(len(x), size)]
        best, probability = map(np.concatenate, zip(*blocks, strict=True))
        return best, probability

    def _block(self, x: Array) -> tuple[Array, Array]:
        q, _ = self._rounded(x)
        norms = np.sqrt(np.maximum(np.sum(q * q, axis=1, keepdims=True), 1))
        logits = (q @ self._coef.T) / norms * self._steps + self._intercept
        gaps = np.minimum(logits.max(axis=1, keepdims=True) - logits, _WIDEST_GAP)
        odds = _odds()[np.rint(gaps * _GAP_STEPS).astype(np.intp)]
        best = logits > 0 if self._multilabel else logits.argmax(axis=1)
        return best, _odds()[0] / odds.sum(axis=1)

    def _rounded(self, rows: Array) -> tuple[Array, Array]:
        """Integers on each row's own scale, and what 1 stands for in each row."""
        rows = rows.astype(np.float64)
        peaks = np.abs(rows).max(axis=1)
        rows /= np.where(peaks > 0, peaks, 1)[:, None]
        return np.rint(rows * self._largest), peaks / self._largest


@functools.cache
def _odds() -> Array:
    """exp(−gap) as integers, whose sum is exact."""
    gaps = np.arange(_WIDEST_GAP * _GAP_STEPS + 1) / _GAP_STEPS
    return np.rint(2.0**40 * np.exp(-gaps)).astype(np.int64)


def _checked_thresholds(thresholds: Any) -> list[float]:
    if isinstance(thresholds, str) or not isinstance(thresholds, Iterable):
        raise TypeError(f"thresholds must be a list of probabilities, not {thresholds!r}")
    cuts = sorted({checks.non_negative("a threshold", cut) for cut in thresholds})
    if cuts and cuts[-1] > 1:
        raise ValueError(f"a threshold is a probability, from 0 to 1, not {cuts[-1]:g}")
    if len(cuts) > MAX_THRESHOLDS:
        raise ValueError(f"there are {len(cuts):,} thresholds, over the limit of {MAX_THRESHOLDS}")
    return cuts
