"""One private fit, from the caller's rows to the weights. `run` is the whole of it, in order."""

import math
import os
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from tqdm import tqdm

from refimpl.accounting import gaussian_epsilon
from refimpl.algorithms import ALGORITHMS, ONE_VS_REST
from refimpl.algorithms.earlier_model import release_own_strength
from refimpl.algorithms.private_descent import (
    COUNT_SHARE,
    SPREAD_SHARE,
    Options,
    signal_of,
    whitens,
)
from refimpl.algorithms.rows import refuse_huge_noise
from refimpl.algorithms.table_encoding import release_encoding
from refimpl.dispatch import (
    Array,
    ProcessGroup,
    computing,
    constant,
    result_dtype,
    sharding_of,
)
from refimpl.dispatch.uploads import without_mesh
from refimpl.embedding import Embedder
from refimpl.inputs import labels, raw
from refimpl.inputs.batches import Batch, is_empty_frame
from refimpl.inputs.encoding import Encoding, declarations
from refimpl.inputs.reading import TableReader, as_vectors, schema_in
from refimpl.mechanisms.keys import NoiseKey
from refimpl.mechanisms.releases import Rehearsal
from refimpl.training import embedded
from refimpl.training.checkpoint import Checkpoint, open_checkpoint
from refimpl.training.delta import DEFAULT_DELTA, CountingAccountant, Target, default_delta
from refimpl.training.noise_source import NoiseSource, arrange_payment
from refimpl.training.public import PublicExamples
from refimpl.training.report import Handover, PrivacyReport
from refimpl.training.settings import FitSettings
from refimpl_common import memory
from refimpl_common.people import LEAST_COUNT
from refimpl_common.rows import BlockRows, lay_out
from refimpl_common.sources import ScratchFile, digest, open_sources, workers_for
from refimpl_common.survey import Survey, take_survey, training_order
from refimpl_common.threads import Threads

Folder: TypeAlias = str | os.PathLike[str] | None

_ENTRY_BYTES = 48  # for an entry of a noisy matrix: its copies, and its noise in float64
_NO_NOISE = 1e12  # a μ at which "auto" whitens
_rehearsed: set[tuple[Any, ...]] = set()


class FitResult(NamedTuple):
    coef: Array
    intercept: Array
    survey: Survey
    layout: dict[str, Any]
    report: PrivacyReport
    fewest_people: float
    """A lower bound from the noisy count, so it is public."""
    too_small: list[Any]
    """The classes that noisy counts show to be too small to learn."""
    link: Array | None = None
    """A regression's. Its weights are then on the host, in float64, as this is."""
    embedder: Embedder | None = None
    encoding: Encoding | None = None
    """A table's. The weights are for the rows that it makes."""


def run(
    settings: FitSettings,
    given: Batch,
    given_examples: Any,
    checkpoint_folder: Folder,
    scratch_folder: Folder,
    engine: str | None,
) -> FitResult:
    """Every worker calls this with its own rows."""
    with ExitStack() as stack:
        fit = _Fit(settings, given, scratch_folder, workers_for(given.x, engine), stack)
        fit.see_that_the_budget_can_pay(checkpoint_folder)
        fit.open_the_rows(given_examples)
        fit.check_the_rows()
        fit.settle_what_is_public()
        fit.begin_the_checkpoint()
        fit.rehearse()
        fit.open_the_accountant()  # nothing is spent before its first release
        fit.encode_a_table()
        return fit.result(fit.train())


class _Fit:
    """The steps of `run`, in order. Each keeps what the later ones need."""

    def __init__(
        self,
        settings: FitSettings,
        given: Batch,
        scratch_folder: Folder,
        workers: ProcessGroup,
        stack: ExitStack,
    ) -> None:
        if workers.size > 1 and is_empty_frame(given.x):  # a worker with no rows still takes part
            given = Batch(lambda: ())
        self.settings, self.given, self.scratch_folder = settings, given, scratch_folder
        self.workers, self.stack = workers, stack
        self.facts, self.classes = settings.facts(), labels.listed_classes(settings.classes)
        delta = settings.delta and float(settings.delta)
        workers.agree(epsilon=float(settings.epsilon), delta=delta)
        classes = None if self.classes is None else self.classes.tolist()
        workers.agree(**self.facts, classes=classes, unit=settings.unit)
        self.embedder = raw.own_embedder(settings.embedder, settings.progress)
        if settings.has_text:
            self.embedder = self.embedder or Embedder(images=False, progress=settings.progress)
        elif self.embedder is not None:
            self.given = given._replace(x=raw.unmistakable(given.x))
        self.threads = stack.enter_context(closing(Threads()))
        self.sharded = sharding_of(given.x)
        if self.sharded is not None:
            stack.enter_context(without_mesh(given.x))
        self.checkpoint: Checkpoint | None = None
        self.encoding: Encoding | None = None
        self.encoded_at: float | None = None
        """After a start, the strength of the fit that made the encoding."""

    def see_that_the_budget_can_pay(self, checkpoint_folder: Folder) -> None:
        settings, workers = self.settings, self.workers
        with workers.together():
            if checkpoint_folder is not None and workers.is_leader:
                self.checkpoint = self.stack.enter_context(open_checkpoint(checkpoint_folder))
        self.target = _target(settings, self.checkpoint, workers)
        self.payment = arrange_payment(
            settings.budget, "fit", self.target, settings.seed, self.checkpoint, workers
        )
        state = self.checkpoint and [True, self.checkpoint.is_before_version_3]
        self.has_checkpoint, self.is_old = workers.gather(state)[0] or [False] * 2

    def open_the_rows(self, examples: Any) -> None:
        """Before format version 3 a fit made sparse rows dense, and knew no tables."""
        settings, embedder, keeps = self.settings, self.embedder, self.scratch_folder is None
        rules: dict[str, Any] = {
            "unit": settings.unit,
            # Methods with width × width matrices gain nothing from sparse rows.
            "keep_sparse": settings.method in ("auto", "adam") and not self.is_old,
            "numeric": settings.numeric,
        }
        if settings.has_text and examples is not None:
            raise ValueError("public examples do not go with text=, which takes the classes' names")
        with self.workers.together():
            if embedder is not None:
                embedded.check_first(self.given, embedder, self.classes, keeps, **rules)
            if embedder is not None and not settings.has_text:
                rules["prepare"] = embedded.once(embedder, keeps)
            elif not self.is_old:
                embed = embedder and embedded.columns_once(embedder, keeps)
                rules["table_reader"] = TableReader(settings.columns, settings.text, embed)
            self.public = None if examples is None else PublicExamples.of(examples, embedder)
        self.sources = open_sources(self.given, self.workers, self._scratch, **rules)

    def check_the_rows(self) -> None:
        """One pass, which refuses rows on which the fit's ε would be wasted or void."""
        overlap = None if self.public is None else self.public.overlap()
        self.survey = take_survey(
            self.sources, self.classes, self.workers, self._check, overlap.add if overlap else None
        )
        with self.workers.together():
            if overlap is not None:
                overlap.refuse(self.survey.first_rows)
            if self.settings.start is not None:
                self.settings.start.check(self.survey)
            self.payment.declare_unit(self.survey.unit)

    def settle_what_is_public(self) -> None:
        """The embedder, the examples and the order of the classes, alike on every worker."""
        settings, survey, workers = self.settings, self.survey, self.workers
        if self.embedder is not None:
            embedded.share(self.embedder, None if settings.has_text else survey.width, workers)
            is_named = settings.class_names and survey.form["labels"] == "strings"
            names = self.classes if is_named and settings.method == "auto" else None
            self.public = embedded.examples(
                self.public, names, self.embedder, self.checkpoint, workers
            )
        self.facts["public_examples"] = None if self.public is None else self.public.digest()
        workers.agree(public_examples=self.facts["public_examples"])
        with workers.together():
            self.order = _class_order(settings, survey)
            self.options = self._options(None if settings.has_text else self.public)
        if survey.multilabel:
            workers.agree(order_of_labels=survey.classes.tolist())

    def begin_the_checkpoint(self) -> None:
        """Or see that it is this fit's."""
        if not self.has_checkpoint:
            return
        terms = {
            "epsilon": self.target.epsilon,
            "delta": self.target.delta,
            "default_delta": self.target.is_default or None,
            **self.facts,
            "classes": self.survey.classes.tolist(),
            "rows": digest(self.sources, self.workers),
        }
        with self.workers.together():
            if self.checkpoint is not None:
                self.checkpoint.begin(terms, self.settings.seed)

    def rehearse(self) -> None:
        """Lay the rows out in blocks, and see that the method can run on their devices."""
        sample = self.sources[0].reader.sample
        self.like = np.zeros(1, np.float32) if sample is None else sample
        with self.workers.together():
            self.backend = self.stack.enter_context(computing(self.like, self.settings.backend))
        self.rows = self._laid_out()
        _, squares = _memory(self.settings.method, self.survey, self.target.mu)
        with self.workers.together():
            _rehearse(self.rows, self.settings.algorithm, squares)

    def open_the_accountant(self) -> None:
        seed, start = self.settings.seed, self.settings.start
        self.noise = NoiseSource(
            NoiseKey(seed if start is None else start.seed(seed)),
            self.payment,
            self.threads,
            self.workers,
            self.checkpoint,
            self.rows.share_a_device_type,
        )
        least = LEAST_COUNT if self.survey.grouped else 1
        self.accountant = CountingAccountant(self.target, self.noise, least)

    def encode_a_table(self) -> None:
        """From here on the sources give rows of numbers, whether they held a table or vectors."""
        survey = self.survey
        if survey.form.get("kind") not in ("table", "either"):
            return
        if (encoding := self._released_encoding()) is None:
            for source in self.sources:
                source.convert(partial(as_vectors, dtype=survey.form["dtype"]), 0)
            return
        survey.width, survey.is_float64, survey.tabular = encoding.width, False, True
        for source, count in zip(self.sources, survey.counts, strict=True):
            source.convert(encoding.rows, 4 * count * encoding.width)
        self.encoding, self.rows = encoding, self._laid_out()
        self.public = self.public and self.public.encoded(encoding)
        self.options = self._options(self.public)

    def train(self) -> Any:
        options = self.options
        if (start := self.settings.start) is not None:
            earlier = start.earlier(self.survey.classes, self.order, self.encoding)
            options = options._replace(earlier=earlier)
        head = ALGORITHMS[self.settings.algorithm](self.rows, self.accountant, options)
        self.noise.finish()
        return head

    def result(self, head: Any) -> FitResult:
        survey, is_numeric = self.survey, self.settings.numeric
        layout = self.sources[0].reader.layout  # which is empty if this worker has no rows
        return FitResult(
            coef=self._handed_back(head.coef),
            intercept=self._handed_back(head.intercept),
            link=self._handed_back(head.link) if is_numeric else None,
            survey=survey,
            layout=layout or {"n_features_in_": survey.form["width"]},
            report=self._report(head),
            fewest_people=self.accountant.fewest_people,
            too_small=[] if is_numeric else survey.classes[head.too_small[self.order]].tolist(),
            embedder=self.embedder,
            encoding=self.encoding,
        )

    def _scratch(self) -> ScratchFile | None:
        if self.scratch_folder is None:
            return None
        return self.stack.enter_context(closing(ScratchFile(self.scratch_folder)))

    def _check(self, survey: Survey) -> None:
        method = self.settings.method
        need_one_label = {
            f"method {method!r}": method in ONE_VS_REST,
            "public": self.public is not None,
            "class_weight": self.settings.class_weight is not None,
        }
        for name in filter(need_one_label.get, need_one_label) if survey.multilabel else ():
            raise ValueError(f"{name} needs one label a row, but y is a matrix with several")
        needed, squares = _memory(method, survey, self.target.mu)
        remedy = "use fewer classes, or narrower rows"
        if squares:
            remedy += f", or method 'adam', which has no {survey.width:,} × {survey.width:,} matrix"
        memory.require_room(needed, None, f"this fit, at width {survey.width:,},", remedy)

    def _options(self, public: PublicExamples | None) -> Options:
        """What the algorithm is told beside the rows: public, and in the order of training."""
        settings, survey, weights = self.settings, self.survey, self.settings.class_weight
        # Before format version 3, a fit took the numbers in y to count the sorted names.
        names = self.classes if self.is_old else None
        start = None if public is None else public.start(survey, names)
        if isinstance(weights, Mapping):
            keys = names if names is not None and labels.has_names(weights) else survey.classes
            weights = labels.public_weights(weights, keys)[np.argsort(self.order)]
        steps = None if settings.steps is None else int(settings.steps)
        options = Options(steps, start, weights, as_many=self.is_old)
        if public is not None and start is not None and not self.is_old:
            options = options._replace(public_mean=public.x.mean(axis=0))
        if settings.progress and self.workers.is_leader:
            options = options._replace(track=partial(tqdm, desc="training", delay=1, leave=False))
        return options

    def _laid_out(self) -> BlockRows:
        needed, _ = _memory(self.settings.method, self.survey, self.target.mu)
        return lay_out(
            self.sources,
            self.survey,
            self.backend,
            self.threads,
            self.workers,
            needed,
            self._scratch,
        )

    def _released_encoding(self) -> Encoding | None:
        """None for vectors. A faint fit keeps the encoding of a far stronger start."""
        settings, rows, accountant = self.settings, self.rows, self.accountant
        schema, is_unsure = schema_in(self.survey.form), self.survey.form["kind"] == "either"
        declared, kept = declarations(settings.columns, schema), None
        refuse_huge_noise(rows, accountant, min(SPREAD_SHARE, 0.5 / (settings.steps or 1)))
        if settings.start is not None and settings.start.head.encoding is not None:
            own, is_unsure = release_own_strength(rows, accountant), False
            kept, self.encoded_at = settings.start.encoding_for(schema, declared, own)
        return kept or release_encoding(rows, accountant, schema, declared, is_unsure)

    def _handed_back(self, weights: Array) -> Array:
        """In the order of the classes, and the array type of the rows."""
        if self.workers.size > 1:  # one with no rows may be of another kind, and round differently
            weights = self.workers.from_leader(lambda: weights)
        if self.settings.numeric:  # whose targets may be far from zero
            return weights
        weights = constant(weights[self.order], self.like, result_dtype(self.like))
        return weights if self.sharded is None else self.sharded.replicate(weights)

    def _report(self, head: Any) -> PrivacyReport:
        settings, target, start = self.settings, self.accountant.target, self.settings.start
        parts = head.strength, head.odds, head.shift
        strength, odds, shift = (part[self.order].tolist() for part in parts)
        own = Handover(strength, float(head.scale), odds, shift, self.encoded_at or min(strength))
        handover = Handover(**self.workers.gather(asdict(own))[0])
        is_listed = self.classes is not None or settings.numeric
        before = 0.0 if start is None else start.report.total_mu or start.report.mu
        total = math.hypot(self.target.mu, before)
        return PrivacyReport(
            epsilon=gaussian_epsilon(target.mu, target.delta),
            delta=target.delta,
            mu=target.mu,
            method=settings.algorithm,
            unit=self.survey.unit,
            seeded=settings.seed is not None or (start is not None and start.report.seeded),
            classes_public=is_listed and (start is None or start.report.classes_public),
            releases=tuple(self.accountant.releases),
            public_examples=len(self.public.y) if self.public and head.used_start else 0,
            backend=self.rows.runs_on,
            start_sha256=self.facts["start"],
            total_mu=None if total == target.mu else total,
            handover=handover if settings.method == "auto" else None,
        )


def _target(settings: FitSettings, checkpoint: Checkpoint | None, workers: ProcessGroup) -> Target:
    """With no δ given, a fit that resumes keeps its own."""
    if settings.delta is not None:
        return Target(float(settings.epsilon), float(settings.delta), False)
    own = default_delta(settings.budget), True
    if checkpoint is not None and 0 < (checkpoint.recorded("delta") or 0) <= DEFAULT_DELTA:
        own = checkpoint.recorded("delta"), bool(checkpoint.recorded("default_delta"))
    return Target(float(settings.epsilon), *workers.gather(own)[0])


def _memory(method: str, survey: Survey, mu: float) -> tuple[int, bool]:
    """Roughly the bytes of the method's matrices, and whether some are width × width."""
    classes, width = 2 if survey.classes is None else len(survey.classes), survey.width
    squares = method != "adam"
    if method == "auto":  # which goes by the noisy count, and that may be higher
        count = survey.people and survey.people + 5 / (mu * math.sqrt(COUNT_SHARE))
        squares = whitens(signal_of(count, classes, width, mu), survey.sparse)
    return _ENTRY_BYTES * width * (classes + squares * width), squares


def _class_order(settings: FitSettings, survey: Survey) -> Array:
    """Each class's row in the weights, while they are trained.

    With several labels a row, it also names the columns of `y`, in `survey.classes`.
    """
    if not survey.multilabel:
        return training_order(survey.classes)
    columns = survey.form["label columns"]
    if labels.is_listed(settings.classes):
        survey.classes = labels.in_given_order(settings.classes)
    elif columns is not None and len(columns) == len(survey.classes):
        survey.classes = labels.in_given_order(columns)
    labels.require_label_columns(columns, survey.classes)
    return np.arange(len(survey.classes))


def _rehearse(rows: BlockRows, method: str, whiten: bool) -> None:
    """A step on no rows, once in a process: what cannot be compiled or run then costs no ε."""
    empty, kind = rows.emptied(any_classes=method in ONE_VS_REST)
    if (case := (kind, method, whiten)) not in _rehearsed:
        ALGORITHMS[method](empty, Rehearsal(_NO_NOISE if whiten else 1.0), Options(1))
        _rehearsed.add(case)
