"""One private fit, from the caller's rows to the weights. `run` is the whole of it, in order."""

import math
import os
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from tqdm import tqdm

from refimpl import checks
from refimpl.accounting import Budget, gaussian_epsilon
from refimpl.accounting.account import Payment
from refimpl.accounting.budget import check_budget
from refimpl.accounting.charges import check_unit
from refimpl.algorithms import ALGORITHMS, METHODS, ONE_VS_REST, REGRESSION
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
    known_backend,
    result_dtype,
    sharding_of,
)
from refimpl.dispatch.uploads import without_mesh
from refimpl.embedding import Embedder
from refimpl.inputs import labels, raw
from refimpl.inputs.batches import Batch
from refimpl.inputs.encoding import Encoding, declarations
from refimpl.inputs.reading import TableReader, as_vectors, schema_in
from refimpl.mechanisms.keys import NoiseKey
from refimpl.mechanisms.releases import Accountant, Rehearsal
from refimpl.training import embedded
from refimpl.training.checkpoint import Checkpoint, open_checkpoint
from refimpl.training.delta import DEFAULT_DELTA, CountingAccountant, Target, default_delta
from refimpl.training.noise_source import NoiseSource, arrange_payment
from refimpl.training.public import PublicExamples
from refimpl.training.report import Handover, PrivacyReport
from refimpl.training.start import Start
from refimpl_common import memory
from refimpl_common.people import LEAST_COUNT
from refimpl_common.rows import BlockRows, lay_out
from refimpl_common.sources import ScratchFile, Source, digest, open_sources, workers_for
from refimpl_common.survey import Survey, take_survey, training_order
from refimpl_common.threads import Threads

Folder: TypeAlias = str | os.PathLike[str] | None

_ENTRY_BYTES = 48  # for an entry of a noisy matrix: its copies, and its noise in float64
_MOST_STEPS = 10**6
_NO_NOISE = 1e12  # a μ at which "auto" whitens
_rehearsed: set[tuple[Any, ...]] = set()


@dataclass(frozen=True)
class FitSettings:
    """The arguments of a private estimator. Making one checks them."""

    epsilon: float
    delta: float | None
    unit: str | None
    budget: Budget | None
    random_state: int | None
    backend: str | None
    progress: bool
    classes: Any = None
    method: str = "auto"
    steps: int | None = None
    class_weight: Any = None
    columns: Any = None
    text: Any = None
    embedder: Any = None
    class_names: bool = False
    numeric: bool = False
    """Whether `y` holds a regression's targets."""
    start: Start | None = None

    def __post_init__(self) -> None:
        checks.positive("epsilon", self.epsilon)
        if self.delta is not None:
            checks.probability("delta", self.delta)
        check_unit(self.unit)
        if self.method not in list(METHODS):
            raise ValueError(f"method must be one of {', '.join(METHODS)}, not {self.method!r}")
        if self.start is not None and self.method != "auto":
            raise ValueError(f"a start needs the method 'auto', not {self.method!r}")
        weights = self.class_weight
        is_balanced = isinstance(weights, str) and weights == "balanced"
        if not (is_balanced or isinstance(weights, Mapping | None)):
            raise ValueError(f"class_weight must be 'balanced', a dict or None, not {weights!r}")
        if self.steps is not None and checks.integer("steps", self.steps, minimum=1) > _MOST_STEPS:
            raise ValueError(f"steps must be at most {_MOST_STEPS:,}")
        if self.random_state is not None:
            checks.integer("random_state", self.random_state, minimum=0)
        check_budget(self.budget)
        known_backend(self.backend)
        raw.own_embedder(self.embedder)
        reader = TableReader(self.columns, self.text)
        if self.embedder is not None and self.columns is not None and not reader.text:
            raise ValueError("with columns, an embedder needs text=, the columns that it embeds")

    @property
    def algorithm(self) -> str:
        return REGRESSION if self.numeric else self.method

    def facts(self) -> dict[str, Any]:
        """What every worker, and a fit that resumes, must share. A checkpoint records these."""
        weights = self.class_weight
        if isinstance(weights, Mapping):
            pairs = labels.by_label(weights).items()
            weights = repr(
                sorted((str(k), checks.positive("a class's weight", v)) for k, v in pairs)
            )
        return {
            "method": self.algorithm,
            "steps": None if self.steps is None else int(self.steps),
            "seeded": self.random_state is not None,
            "classes_public": labels.is_listed(self.classes),
            "class_weight": weights,
            "columns": Encoding((*declarations(self.columns).values(),)).to_json() or None,
            "start": self.start and self.start.sha256,
        }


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
    """Every worker calls this with its own rows. Nothing is spent before step 5."""
    facts, classes = settings.facts(), labels.listed_classes(settings.classes)
    seed = None if settings.random_state is None else int(settings.random_state)
    start = settings.start
    sharded, workers = sharding_of(given.x), workers_for(given.x, engine)
    workers.agree(epsilon=float(settings.epsilon), delta=settings.delta and float(settings.delta))
    workers.agree(
        **facts, classes=None if classes is None else classes.tolist(), unit=settings.unit
    )
    embedder = raw.own_embedder(settings.embedder, settings.progress)
    if has_text := bool(TableReader(text=settings.text).text):
        embedder = embedder or Embedder(images=False, progress=settings.progress)
        if given_examples is not None:
            raise ValueError("public examples do not go with text=, which takes the classes' names")
    elif embedder is not None:
        given = given._replace(x=raw.unmistakable(given.x))
    with ExitStack() as stack:
        threads = stack.enter_context(closing(Threads()))
        if sharded is not None:
            stack.enter_context(without_mesh(given.x))

        def scratch() -> ScratchFile | None:
            if scratch_folder is None:
                return None
            return stack.enter_context(closing(ScratchFile(scratch_folder)))

        # 1. See that the budget can pay.
        checkpoint = None
        with workers.together():
            if checkpoint_folder is not None and workers.is_leader:
                checkpoint = stack.enter_context(open_checkpoint(checkpoint_folder))
        target = _target(settings, checkpoint, workers)
        payment = arrange_payment(settings.budget, "fit", target, seed, checkpoint, workers)
        state = checkpoint and [True, checkpoint.is_before_version_3]
        records, is_old = workers.gather(state)[0] or [False] * 2

        # 2. Read the rows once, and check them. Methods with width × width matrices gain nothing
        # from sparse rows. Before format version 3 a fit made them dense, and knew no tables.
        keep_sparse = settings.method in ("auto", "adam") and not is_old
        rules: dict[str, Any] = {
            "unit": settings.unit,
            "keep_sparse": keep_sparse,
            "numeric": settings.numeric,
        }
        with workers.together():
            if embedder is not None:
                embedded.check_first(given, embedder, classes, scratch_folder is None, **rules)
            if embedder is not None and not has_text:
                rules["prepare"] = embedded.once(embedder, keeps=scratch_folder is None)
            elif not is_old:
                embed = embedder and embedded.columns_once(embedder, scratch_folder is None)
                rules["table_reader"] = TableReader(settings.columns, settings.text, embed)
            public = None if given_examples is None else PublicExamples.of(given_examples, embedder)
        sources = open_sources(given, workers, scratch, **rules)
        survey = _first_pass(settings, sources, classes, public, payment, target, workers)
        if embedder is not None:
            embedded.share(embedder, survey.width, workers)
            is_named = settings.class_names and survey.form["labels"] == "strings"
            names = classes if is_named and settings.method == "auto" else None
            public = embedded.examples(public, names, embedder, checkpoint, workers)
        facts["public_examples"] = None if public is None else public.digest()
        workers.agree(public_examples=facts["public_examples"])
        with workers.together():
            order = _class_order(settings, survey)
            options = _options(
                settings, survey, order, None if has_text else public, is_old, workers
            )
        if survey.multilabel:
            workers.agree(order_of_labels=survey.classes.tolist())

        # 3. Start the checkpoint, or see that it is this fit's.
        if records:
            terms: dict[str, Any] = {"epsilon": target.epsilon, "delta": target.delta}
            terms |= {"default_delta": target.is_default or None, **facts}
            terms |= {"classes": survey.classes.tolist(), "rows": digest(sources, workers)}
            with workers.together():
                if checkpoint is not None:
                    checkpoint.begin(terms, seed)

        # 4. Lay the rows out in blocks, and see that the method can run on their devices.
        reader = sources[0].reader
        like = np.zeros(1, np.float32) if reader.sample is None else reader.sample
        with workers.together():
            backend = stack.enter_context(computing(like, settings.backend))
        needed, squares = _memory(settings.method, survey, target.mu)
        rows = lay_out(sources, survey, backend, threads, workers, needed, scratch)
        with workers.together():
            _rehearse(rows, settings.algorithm, squares)

        # 5. Run the algorithm. Its first release charges the budget.
        key = NoiseKey(seed if start is None else start.seed(seed))
        noise = NoiseSource(key, payment, threads, workers, checkpoint, rows.share_a_device_type)
        accountant = CountingAccountant(target, noise, LEAST_COUNT if survey.grouped else 1)
        encoding, encoded_at = None, None
        if survey.form.get("kind") in ("table", "either"):
            encoding, encoded_at = _encode(settings, sources, survey, rows, accountant)
        if encoding is not None:
            needed, _ = _memory(settings.method, survey, target.mu)
            rows = lay_out(sources, survey, backend, threads, workers, needed, scratch)
            public = public and public.encoded(encoding)
            options = _options(settings, survey, order, public, is_old, workers)
        if start is not None:
            options = options._replace(earlier=start.earlier(survey.classes, order, encoding))
        head = ALGORITHMS[settings.algorithm](rows, accountant, options)
        noise.finish()

        # 6. Hand the weights back, in the order of the classes and the array type of the rows.
        def hand_back(weights: Array) -> Array:
            if workers.size > 1:  # one with no rows may be of another kind, and round differently
                weights = workers.from_leader(lambda: weights)
            if settings.numeric:  # whose targets may be far from zero
                return weights
            weights = constant(weights[order], like, result_dtype(like))
            return weights if sharded is None else sharded.replicate(weights)

        coef, intercept = map(hand_back, head[:2])
        link = hand_back(head.link) if settings.numeric else None
        strength, shift = head.strength[order].tolist(), head.shift[order].tolist()
        left = Handover(strength, float(head.scale), shift, encoded_at or min(strength))
        handover = Handover(**workers.gather(asdict(left))[0])
    report = PrivacyReport(
        epsilon=gaussian_epsilon(accountant.target.mu, accountant.target.delta),
        delta=accountant.target.delta,
        mu=accountant.target.mu,
        method=settings.algorithm,
        unit=survey.unit,
        seeded=seed is not None or (start is not None and start.report.seeded),
        classes_public=(classes is not None or settings.numeric)
        and (start is None or start.report.classes_public),
        releases=tuple(accountant.releases),
        public_examples=len(public.y) if public is not None and head.used_start else 0,
        backend=rows.runs_on,
        start_sha256=facts["start"],
        handover=handover if settings.method == "auto" else None,
    )
    layout = reader.layout or {"n_features_in_": survey.form["width"]}  # a worker may have no rows
    too_small = [] if settings.numeric else survey.classes[head.too_small[order]].tolist()
    fewest = accountant.fewest_people
    return FitResult(
        coef, intercept, survey, layout, report, fewest, too_small, link, embedder, encoding
    )


def _target(settings: FitSettings, checkpoint: Checkpoint | None, workers: ProcessGroup) -> Target:
    """With no δ given, a fit that resumes keeps its own."""
    if settings.delta is not None:
        return Target(float(settings.epsilon), float(settings.delta), False)
    own = default_delta(settings.budget), True
    if checkpoint is not None and 0 < (checkpoint.recorded("delta") or 0) <= DEFAULT_DELTA:
        own = checkpoint.recorded("delta"), bool(checkpoint.recorded("default_delta"))
    return Target(float(settings.epsilon), *workers.gather(own)[0])


def _first_pass(
    settings: FitSettings,
    sources: list[Source],
    classes: Array | None,
    public: PublicExamples | None,
    payment: Payment,
    target: Target,
    workers: ProcessGroup,
) -> Survey:
    """Refuses rows that the fit cannot take, or on which its ε would be wasted or void."""

    def check(survey: Survey) -> None:
        need_one_label = {
            f"method {settings.method!r}": settings.method in ONE_VS_REST,
            "public": public is not None,
            "class_weight": settings.class_weight is not None,
        }
        for name in filter(need_one_label.get, need_one_label) if survey.multilabel else ():
            raise ValueError(f"{name} needs one label a row, but y is a matrix with several")
        needed, squares = _memory(settings.method, survey, target.mu)
        remedy = "use fewer classes, or narrower rows"
        if squares:
            remedy += f", or method 'adam', which has no {survey.width:,} × {survey.width:,} matrix"
        memory.require_room(needed, None, f"this fit, at width {survey.width:,},", remedy)

    overlap = None if public is None else public.overlap()
    survey = take_survey(sources, classes, workers, check, overlap.add if overlap else None)
    with workers.together():
        if overlap is not None:
            overlap.refuse(survey.first_rows)
        if settings.start is not None:
            settings.start.check(survey)
        payment.declare_unit(survey.unit)
    return survey


def _encode(
    settings: FitSettings,
    sources: list[Source],
    survey: Survey,
    rows: BlockRows,
    accountant: Accountant,
) -> tuple[Encoding | None, float | None]:
    """Release the encoding, if the rows are a table's. The sources then give rows of numbers.

    A faint fit keeps the encoding of a far stronger start. After a start, the strength of the
    encoding's fit is returned too.
    """
    schema, is_unsure = schema_in(survey.form), survey.form["kind"] == "either"
    declared = declarations(settings.columns, schema)
    refuse_huge_noise(rows, accountant, min(SPREAD_SHARE, 0.5 / (settings.steps or 1)))
    encoding, strength = None, None
    if settings.start is not None and settings.start.head.encoding is not None:
        own, is_unsure = release_own_strength(rows, accountant), False
        encoding, strength = settings.start.encoding_for(schema, declared, own)
    encoding = encoding or release_encoding(rows, accountant, schema, declared, is_unsure)
    if encoding is not None:
        survey.width, survey.is_float64, survey.tabular = encoding.width, False, True
    for source, count in zip(sources, survey.counts, strict=True):
        rows_of = encoding.rows if encoding else partial(as_vectors, dtype=survey.form["dtype"])
        source.convert(rows_of, 4 * count * survey.width * survey.tabular)
    return encoding, strength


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


def _options(
    settings: FitSettings,
    survey: Survey,
    order: Array,
    public: PublicExamples | None,
    is_old: bool,
    workers: ProcessGroup,
) -> Options:
    """What the algorithm is told beside the rows, all of it public, in the order of training."""
    # Before format version 3, a fit took the numbers in y to count the sorted names.
    names = labels.listed_classes(settings.classes) if is_old else None
    start, weights = None if public is None else public.start(survey, names), settings.class_weight
    if isinstance(weights, Mapping):
        keys = names if names is not None and labels.has_names(weights) else survey.classes
        weights = labels.public_weights(weights, keys)[np.argsort(order)]
    options = Options(None if settings.steps is None else int(settings.steps), start, weights)
    options = options._replace(as_many=is_old)
    if public is not None and start is not None and not is_old:
        options = options._replace(public_mean=public.x.mean(axis=0))
    if settings.progress and workers.is_leader:
        options = options._replace(track=partial(tqdm, desc="training", delay=1, leave=False))
    return options


def _rehearse(rows: BlockRows, method: str, whiten: bool) -> None:
    """A step on no rows, once in a process: what cannot be compiled or run then costs no ε."""
    empty, kind = rows.emptied(any_classes=method in ONE_VS_REST)
    if (case := (kind, method, whiten)) not in _rehearsed:
        ALGORITHMS[method](empty, Rehearsal(_NO_NOISE if whiten else 1.0), Options(1))
        _rehearsed.add(case)
