"""`PrivateClassifier`: the scikit-learn face of a private fit, and its file."""

import inspect
import os
import traceback
import warnings
from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import Any, ClassVar, Self, TypeVar

from sklearn import get_config
from sklearn.base import BaseEstimator, is_classifier

from refimpl import container
from refimpl.accounting import Budget, gaussian_epsilon
from refimpl.accounting.charges import PrivacyLeakWarning, noting_charges
from refimpl.inputs.batches import Batch
from refimpl.inputs.labels import FROM_LABELS, by_label
from refimpl.linear.estimator import LinearModel, fill_head, head_contents, head_of, use_embedder
from refimpl.mechanisms.keys import require_eager
from refimpl.removal.certificate import Certificate
from refimpl.removal.provenance import Exposure, Provenance, signed
from refimpl.removal.signatures import PublicKey
from refimpl.training.evaluation import PrivateScoreMixin
from refimpl.training.fit import FitResult, Folder, run
from refimpl.training.report import PrivacyReport
from refimpl.training.settings import FitSettings
from refimpl.training.start import Start

KIND = "PrivateClassifier"
"""In its file."""
_SAVED_SETTINGS = ("epsilon", "delta", "method", "steps")

Model = TypeVar("Model", bound="PrivateModel")


class PrivateModel(LinearModel):
    """What the private estimators share: the fit's guards, and the report in their files."""

    epsilon: float
    unit: str | None
    _kind: ClassVar[str]
    privacy_report_: PrivacyReport
    provenance_: Provenance | None = None
    """The signed statement of the store that trained it."""
    __metadata_request__fit: ClassVar = {"groups": True}

    def set_params(self, **params: Any) -> Self:
        """Set arguments by name, as in scikit-learn. A seed that a wrapper chooses is refused."""
        if params.get("random_state") is not None:
            _refuse_wrappers_seed()
        super().set_params(**params)
        return self

    def get_metadata_routing(self) -> Any:
        """As in scikit-learn. `fit` asks for `groups`, unless the unit is "row"."""
        request = super().get_metadata_routing()
        if self.unit == "row":
            request.fit.add_request(param="groups", alias=False)
        return request

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def __sklearn_clone__(self) -> Any:
        if self.unit != "row":
            _refuse_dropped_groups(self)
        return super().__sklearn_clone__()

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], *, backend: str | None = None, embedder: Any = None
    ) -> Self:
        """Open a saved model, as `refimpl.load` does. It predicts on any array type."""
        model = into_model(cls(backend=backend), container.read(path))
        use_embedder(model, embedder)
        return model

    def verify_certificate(self, certificate: Certificate, public_key: PublicKey) -> Exposure:
        """Check that a signed store trained this model after that erasure, with no rows or ledger.

        Raises `VerificationError` if not. A signature shows who said it, not that it is true.

        Parameters
        ----------
        certificate
            An erasure's. The answer is for the ids that it shows.
        public_key
            The `.pub` file from `keygen`, or an `Ed25519PublicKey`.

        Returns
        -------
        Exposure
            Whether the model never saw those ids, or else the epsilon at which it hides them.
        """
        own = signed(self.provenance_)
        return own.exposure(head_of(self), self.privacy_report_, certificate, public_key)

    def check_records(self, public_key: PublicKey) -> None:
        """Check that the holder of this key has signed these weights and their guarantee."""
        signed(self.provenance_).check(head_of(self), self.privacy_report_, public_key)

    def _check_settings(self, start: Any = None) -> FitSettings:
        names = {field.name for field in fields(FitSettings)}
        own = {name: value for name, value in vars(self).items() if name in names}
        if start is not None:
            own["start"] = Start.of(start, self._kind)
            own = own["start"].defaults(own)
        return FitSettings(**own, numeric=not is_classifier(self))

    def _fit(
        self,
        settings: FitSettings,
        given: Batch,
        public: Any,
        checkpoint: Folder,
        scratch: Folder,
        distributed: str | None,
    ) -> FitResult:
        """Call it inside `noting_charges`."""
        if distributed not in (None, "torch", "jax"):
            raise ValueError(f"distributed must be 'torch' or 'jax', not {distributed!r}")
        require_eager()
        found = run(settings, given, public, checkpoint, scratch, distributed)
        self.coef_, self.intercept_ = found.coef, found.intercept
        classes = found.survey.classes if is_classifier(self) else None
        self._adopt(classes, found.layout, found.embedder, found.encoding)
        self.privacy_report_, self._declared = found.report, settings.columns
        self.__dict__.pop("provenance_", None)
        _warn_of_large_delta(found.report, found.fewest_people)
        return found

    def _contents(self, settings: tuple[str, ...]) -> container.Contents:
        contents = head_contents(self, settings)
        contents.sections["report"] = asdict(self.privacy_report_)
        if self.provenance_ is not None:
            self.provenance_.add_to(contents)
        return contents

    def _fill(self, contents: container.Contents) -> None:
        """The head and the settings of a file, once `privacy_report_` is set."""
        raise NotImplementedError


class PrivateClassifier(PrivateScoreMixin, PrivateModel):
    """A linear classifier on tables or vectors, under (epsilon, delta)-differential privacy.

    Neighbouring data sets differ by adding or removing one row, or one group's rows. The class
    list, the width and these arguments are public; the number of rows is not. Only a vector's
    direction counts. A table needs no bounds: what is learnt about its columns is inside epsilon.

    Parameters
    ----------
    epsilon, delta
        The guarantee of one fit. By default δ is 1e-5, or the budget's if that is less. From about
        100,000 people on, it is a power of ten below one over their noisy count.
    classes
        Every possible label, which `fit` needs. "from_labels" reads them from `y`. The guarantee
        then does not cover the list, in which a rare label shows that someone has it.
    unit
        "group" makes `fit` refuse to run without `groups`, and "row" with them. By default
        either runs, and the report says which it was. Only with "row" may a search keep its
        `groups` from the fit.
    method
        "auto", "newton", "least_squares", "feature_covariance" or "adam".
    budget
        A `Budget` that pays for each fit, or refuses it.
    random_state
        An integer repeats a run. Whoever knows or guesses it can subtract the noise. A wrapper
        that would set it, such as `BaggingClassifier`, is refused.
    backend
        "numpy", "torch" or "jax". By default the type of `X` decides. On a CPU all three run the
        same compiled kernels.
    steps
        The number of descent or Newton steps, in place of the method's own choice.
    class_weight
        "balanced", or a dict of public weights by label. A class's predicted odds are multiplied
        by its weight, which "balanced" takes from noisy counts. Either warns of classes that are
        too small to learn.
    embedder
        An `Embedder`, or a model's name. `X` may then hold texts or images, in every method.
    class_names
        With an embedder of texts, the method "auto" takes the name of each of `classes` as a
        public example of it. False turns that off.
    progress
        Show a progress bar on long fits.
    columns
        What is public about a table's columns, which then costs nothing to learn: a tuple of
        bounds, a list of categories or a vector's length, as in
        `{"age": (18, 90), "plan": ["free", "paid"]}`. Even an empty dict makes `X` a table.
    text
        The names of a table's columns to embed, with `embedder` or else the default one.

    Attributes
    ----------
    coef_, intercept_
        Of shapes (classes, width) and (classes,), in the array type, dtype and device of `X`.
    classes_
        The sorted labels, as a NumPy array. With several labels a row, the names of the columns.
    multilabel_
        Whether it was fitted with several labels a row.
    embedder_
        The fitted embedder, or None. The saved model holds its record, and refuses other weights.
    encoding_
        How a table's cells become the rows that `coef_` weighs, or None for vectors.
    privacy_report_
        The guarantee, and every release behind it.

    Examples
    --------
    >>> import refimpl
    >>> from sklearn.datasets import load_digits
    >>> X, y = load_digits(return_X_y=True)
    >>> model = refimpl.PrivateClassifier(epsilon=3.0, delta=1e-5, classes=range(10)).fit(X, y)
    >>> model.score(X, y) > 0.85, model.privacy_report_.unit
    (True, 'row')
    """

    _kind = KIND

    def __init__(
        self,
        epsilon: float = 1.0,
        delta: float | None = None,
        *,
        classes: Any = None,
        unit: str | None = None,
        method: str = "auto",
        budget: Budget | None = None,
        random_state: int | None = None,
        backend: str | None = None,
        steps: int | None = None,
        class_weight: Any = None,
        embedder: Any = None,
        class_names: bool = True,
        progress: bool = False,
        columns: Any = None,
        text: Any = None,
    ) -> None:
        self.epsilon = epsilon
        self.delta = delta
        self.classes = classes
        self.unit = unit
        self.method = method
        self.budget = budget
        self.random_state = random_state
        self.backend = backend
        self.steps = steps
        self.class_weight = class_weight
        self.embedder = embedder
        self.class_names = class_names
        self.progress = progress
        self.columns = columns
        self.text = text

    def fit(
        self,
        X: Any,
        y: Any = None,
        groups: Any = None,
        *,
        public: tuple[Any, Any] | None = None,
        start: Self | None = None,
        checkpoint: Folder = None,
        scratch: Folder = None,
        distributed: str | None = None,
    ) -> Self:
        """Train on rows `X` with labels `y`, and return the estimator.

        If this raises on bad input, no budget is spent and the estimator is as it was.

        Parameters
        ----------
        X
            A table: a frame, a list of dicts or a narrow array.
            A matrix, which may be sparse, a memory map or a sharded `jax.Array`, or a column of
            vectors, texts or images. Or batches `(x, y)` or `(x, y, groups)`, from an iterable or
            from a function that returns one: every pass must give the same rows in the same order.
        y
            A label for each row, unless the batches bring them. Or a matrix of zeros and ones with
            a column for each of `classes`, in their given order, for several labels a row.
        groups
            A person's id for each row. The guarantee then covers all of a person's rows together.
        public
            `(X, y)`: examples that need no privacy, such as descriptions of the classes. They may
            cover only some classes. The model can reveal them, so rows of `X` are refused.
            `refimpl.WithNames(X, y)` says that they are names, which anyone may have
            typed. Only the method "auto" takes them.
        start
            An earlier private model to go on from, which costs nothing more. It counts by its known
            noise, and for less in classes where it no longer fits. Its classes, embedder, `columns`
            and `text` are the defaults. The report's epsilon is this fit's alone: people who were
            in both fits have spent both, which a shared `budget` counts.
        checkpoint
            A folder that records each release. The same call goes on from it after an
            interruption. It holds a hash of the rows, so keep it as private as they are.
        scratch
            A folder for nameless copies of batched rows, so that `X` is read only once. Without
            it, the vectors of texts and images are kept in memory.
        distributed
            "torch" or "jax": every worker of that engine makes this call, with its own rows.
        """
        settings = self._check_settings(start)
        if settings.classes is None:
            raise ValueError(
                "a private fit needs classes= or --classes, the public list of every possible "
                "label. With 'from_labels' it is read from the private labels, and the model then "
                "reveals which of them occur"
            )
        if public is not None and self.method != "auto":
            raise ValueError(f"public examples need the method 'auto', not {self.method!r}")
        with noting_charges():
            given = Batch(X, y, groups)
            found = self._fit(settings, given, public, checkpoint, scratch, distributed)
            self.multilabel_ = found.survey.multilabel
            _warn_of_small_classes(found.too_small, float(self.epsilon))
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, whole or not at all. It holds no seed and no budget."""
        contents, weights = self._contents((*_SAVED_SETTINGS, "unit")), self.class_weight
        if isinstance(weights, Mapping):  # JSON's keys would lose their type
            weights = [[label, float(weight)] for label, weight in by_label(weights).items()]
        contents.sections["config"] |= {"class_weight": weights, "multilabel": self.multilabel_}
        container.write(path, contents)

    def _fill(self, contents: container.Contents) -> None:
        config, is_public = contents.sections["config"], self.privacy_report_.classes_public
        settings = _SAVED_SETTINGS if contents.version == 1 else (*_SAVED_SETTINGS, "unit")
        fill_head(self, contents, settings, is_public)
        if not is_public and contents.version >= 3:  # it was a choice by then
            self.classes = FROM_LABELS
        weights = config.get("class_weight")
        self.class_weight = dict(weights) if isinstance(weights, list) else weights
        self.multilabel_ = bool(config.get("multilabel", False))


def into_model(model: Model, contents: container.Contents) -> Model:
    """Fill an unfitted `model`."""
    with container.reading(contents, model._kind):
        model.privacy_report_ = PrivacyReport.from_json(contents.sections["report"])
        model._fill(contents)
        model.provenance_ = Provenance.read(contents)
    return model


def _warn_of_large_delta(report: PrivacyReport, people: float) -> None:
    """A δ that the user chose is kept. Gaussian noise gives a guarantee at every other δ too."""
    if report.delta * people >= 1:
        suited = 10.0 ** -len(str(int(people)))
        warnings.warn(
            f"delta={report.delta:g} is too large to mean much, since by the noisy count there are "
            f"over 1/delta people. Quote epsilon={gaussian_epsilon(report.mu, suited):.3g} at "
            f"delta={suited:g}, which this model also has. The default delta suits the count",
            PrivacyLeakWarning,
            stacklevel=4,
        )


def _warn_of_small_classes(labels: list[object], epsilon: float) -> None:
    if labels:
        more = f" and {len(labels) - 20} more" if len(labels) > 20 else ""
        warnings.warn(
            f"by their noisy counts, these classes are too small to learn well at epsilon = "
            f"{epsilon:g}: {', '.join(map(repr, labels[:20]))}{more}. Give public examples of "
            "them, merge them, or raise epsilon",
            stacklevel=3,
        )


# scikit-learn's wrappers can drop the groups or choose the seed. They tell an estimator of neither,
# and its `fit` may run in another process. So both are read from the call stack, at the moment when
# the wrapper clones the estimator or sets its parameters.


def _refuse_dropped_groups(estimator: BaseEstimator) -> None:
    """A search gives `groups` to its splitter alone, unless metadata routing takes them further."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        is_theirs = str(frame.f_globals.get("__name__")).startswith("sklearn.")
        if not is_theirs or not (routed := frame.f_locals.get("routed_params")):
            continue
        if routed.get("splitter", {}).get("split", {}).get("groups") is None:
            continue
        names = {name.rpartition("__")[2] for name in routed.get("estimator", {}).get("fit", {})}
        if names.isdisjoint({"groups", estimator.get_metadata_routing().fit.requests["groups"]}):
            cure = (
                "let each estimator on the way request groups and pass them on"
                if get_config()["enable_metadata_routing"]
                else "call sklearn.set_config(enable_metadata_routing=True) first, and give a "
                "function such as cross_validate params={'groups': groups}"
            )
            raise ValueError(
                "this search or cross-validation gives groups only to its splitter, so the fits "
                f"would protect single rows; {cure}. If the groups are not people, set unit='row'"
            )


def _refuse_wrappers_seed() -> None:
    """An ensemble seeds its members with 31 bits, which it keeps. A search sets only the user's."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        code = frame.f_code
        if code.co_varnames[:1] != ("self",) or code.co_name.endswith("set_params"):
            continue
        owner = frame.f_locals.get("self")
        if isinstance(owner, BaseEstimator):
            if any(kind.__name__ == "BaseSearchCV" for kind in type(owner).__mro__):
                return
            raise ValueError(
                f"{type(owner).__name__} sets the random_state of a private model, and whoever "
                "finds that seed can subtract the noise. An ensemble may also resample the rows, "
                "which would count a person twice. Fit one model, with all of the epsilon"
            )
