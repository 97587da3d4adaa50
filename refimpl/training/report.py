"""What a private fit and a private evaluation report. All of it may be published."""

import math
import os
from dataclasses import astuple, dataclass, field
from typing import Any, Self

import numpy as np

from refimpl import plots
from refimpl.accounting import gaussian_epsilon
from refimpl.mechanisms.releases import Release as Release

THRESHOLDS = (0.5, 0.7, 0.9)


@dataclass(frozen=True)
class Handover:
    """What a later fit needs to go on from a model. It all comes from the releases."""

    strength: list[float]
    """For each class, the noisy people times μ, added in squares over the model's starts."""
    scale: float
    odds: list[float]
    shift: list[float]
    """Calibration made the logits `scale` · z + `odds`, and class weights added `shift`. A
    regressor's `scale` is the radius of its rows.
    """
    encoded_at: float
    """The strength of the one fit that released the encoding."""


@dataclass(frozen=True)
class PrivacyReport:
    """The model is (epsilon, delta)-private against adding or removing one `unit`."""

    epsilon: float
    delta: float
    mu: float
    """The cost that goes with them. If a noisy count lowered δ, a budget is charged a bit more."""
    method: str
    unit: str
    """"row", or "group" for a fit with `groups=`."""
    seeded: bool
    """If so, the guarantee does not hold against anyone who knows or guesses the seed."""
    classes_public: bool
    """If not, the class list was read from the labels, and the guarantee does not cover it."""
    releases: tuple[Release, ...] = field(repr=False)
    public_examples: int = 0
    """How many public examples descent started from: 0 if it did not need or trust them."""
    backend: str | None = field(default=None, compare=False)
    """What the fit ran on, such as "cpu (AVX2)". None if it was trained before format version 3."""
    start_sha256: str | None = None
    """Of the weights of the model that the fit started from. `epsilon` is this fit's alone: see
    `total_epsilon`.
    """
    total_mu: float | None = None
    """What a budget is charged for this fit and all its starts together, if that is not `mu`."""
    handover: Handover | None = field(default=None, repr=False, compare=False)

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        releases = tuple(Release(**each) for each in record["releases"])
        handover = Handover(**record["handover"]) if record.get("handover") else None
        return cls(**{**record, "releases": releases, "handover": handover})

    @property
    def total_epsilon(self) -> float:
        """The ε, at `delta`, for people who were in this fit and in all that it was built on."""
        if self.start_sha256 is None or self.total_mu is None:
            return self.epsilon
        return gaussian_epsilon(self.total_mu, self.delta)

    @property
    def encoding_share(self) -> float:
        """The share of μ² that went on learning about a table's columns."""
        return sum(r.share for r in self.releases if r.name.startswith("column"))


@dataclass(frozen=True)
class Estimate:
    """A share between 0 and 1, with its error bars.

    Attributes
    ----------
    value
        The estimate. It is NaN if the noisy counts show no row to take a share of.
    low, high
        An interval for the exact figure on the evaluated rows. It allows for the noise.
    population_low, population_high
        A wider one for the figure on new people, drawn as these were. It allows for the size of
        the sample too.

    Examples
    --------
    >>> from refimpl import Estimate
    >>> print(Estimate(0.84, 0.83, 0.85, 0.82, 0.86))
    0.840 (0.830 to 0.850)
    """

    value: float
    low: float
    high: float
    population_low: float
    population_high: float

    def __float__(self) -> float:
        return self.value

    def __str__(self) -> str:
        value = "    ?" if math.isnan(self.value) else f"{self.value:.3f}"
        return f"{value} ({self.low:.3f} to {self.high:.3f})"


@dataclass(frozen=True)
class PrivateScore:
    """What `PrivateClassifier.private_score` found. All of it may be published.

    Attributes
    ----------
    accuracy
        The share of rows that are predicted right. In every figure each person counts once, so
        with groups a row has the weight 1 / (its person's rows).
    recall
        For each class, the share of its rows that are predicted right.
    coverage
        For each threshold, the share of rows whose likeliest class has at least that probability.
    precision
        For each threshold, the share of those rows that are predicted right.
    auc
        With two classes, the area under the ROC curve. The second of `classes_` is the positive.
    positive_precision, positive_recall
        With two classes, those of calling a row positive from each threshold on. They hold the
        thresholds that were asked for, and as many more as the noise allows.
    calibration
        With two classes, the share of positives among the rows whose probability is in each span
        `(low, high)`. It lies within the span if the model is calibrated.
    label_precision
        With several labels a row, the share of each label's predictions that are right. `accuracy`
        then counts the rows whose labels are all right, and there are no thresholds.
    confidence
        The probability that any one interval holds its figure.
    epsilon, delta, unit
        The figures together are (epsilon, delta)-private against adding or removing one "row" or
        one "group" of the evaluated rows.
    seeded
        If so, the guarantee does not hold against anyone who knows or guesses the seed.
    releases
        The noisy tables behind the figures: their sensitivity, noise and share of the cost.

    Examples
    --------
    >>> import refimpl
    >>> X, y = [[1.0, 0.0], [0.0, 1.0]] * 500, ["no", "yes"] * 500
    >>> model = refimpl.PrivateClassifier(classes=["no", "yes"]).fit(X, y)
    >>> score = model.private_score(X, y, epsilon=1.0, thresholds=[0.9])
    >>> list(score.recall), list(score.precision), score.unit
    (['no', 'yes'], [0.9], 'row')
    """

    accuracy: Estimate
    recall: dict[Any, Estimate]
    confidence: float
    epsilon: float
    delta: float
    unit: str
    seeded: bool
    releases: tuple[Release, ...] = field(repr=False)
    coverage: dict[float, Estimate] = field(default_factory=dict)
    precision: dict[float, Estimate] = field(default_factory=dict)
    auc: Estimate | None = None
    positive_precision: dict[float, Estimate] = field(default_factory=dict, repr=False)
    positive_recall: dict[float, Estimate] = field(default_factory=dict, repr=False)
    calibration: dict[tuple[float, float], Estimate] = field(default_factory=dict, repr=False)
    label_precision: dict[Any, Estimate] = field(default_factory=dict)

    def __float__(self) -> float:
        return self.accuracy.value

    def figure(self) -> Any:
        """With two classes, a matplotlib figure of precision and recall, and of calibration."""
        if self.auc is None:
            raise ValueError("only the score of a model with two classes has a plot")
        figure = plots.new_figure()
        by_threshold, by_span = figure.subplots(1, 2)
        for name, curve in ("precision", self.positive_precision), ("recall", self.positive_recall):
            values, lows, highs, *_ = zip(*map(astuple, curve.values()), strict=True)
            known = np.subtract(highs, lows) < 0.8
            by_threshold.plot(list(curve), np.where(known, values, np.nan), ".-", label=name)
            by_threshold.fill_between(list(curve), lows, highs, alpha=0.2)
        by_threshold.set(xlabel="threshold", ylim=(0, 1.02), title=f"AUC {self.auc}")
        by_threshold.legend(frameon=False)

        by_span.plot([0, 1], [0, 1], ":", color="grey")
        for (low, high), rate in self.calibration.items():
            by_span.fill_between([low, high], rate.low, rate.high, color="C2", alpha=0.2, lw=0)
            by_span.hlines(rate.value, low, high, color="C2")
        by_span.set(
            xlabel="predicted probability", ylabel="share of positives", title="calibration"
        )
        figure.suptitle(
            f"ε = {self.epsilon:.3g}; the bands hold with {self.confidence:.0%} probability"
        )
        return figure

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Write `figure()` to a .png, .svg or .pdf file. This needs the `plot` extra."""
        plots.save(self.figure, path)
