"""`train`, on a data file or on a store, and `demo`."""

import argparse
import functools
import os
import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from refimpl import PrivateClassifier, RemovableClassifier, WithNames, container
from refimpl.algorithms import METHODS
from refimpl.algorithms.descent_to_delete import LOSSES
from refimpl.cli import options, output, sources
from refimpl.cli.options import command, flag, one_of, path, section, switch
from refimpl.dispatch import Array, ProcessGroup
from refimpl.dispatch.devices import embedder_device, launched_workers, on_device
from refimpl.inputs.labels import FROM_LABELS, listed_classes
from refimpl.inputs.units import DifferentUnits
from refimpl.io import class_lists
from refimpl.io.embedder import DEFAULT_EMBEDDER, Embedder
from refimpl.io.files import shards
from refimpl.io.selection import UNNAMED, Data, Selection
from refimpl.io.source import read_examples, request_for
from refimpl.linear.head import check_settings, file_columns
from refimpl.removal.store import require_vacant

Classifier = PrivateClassifier | RemovableClassifier
_TRAINING = (
    flag("--epsilon", None, "the privacy budget; smaller is more private", type=float),
    flag("--delta", None, "default: 1e-5, or less in a private fit of many people", type=float),
    flag("--method", None, "default: auto", choices=METHODS),
    options.SEED,
    options.BACKEND,
)


def _allow_dashes_in_lists(parser: argparse.ArgumentParser) -> None:
    """Or argparse takes the lists -1,1 and -ve,+ve for flags. It has no public switch for this."""
    parser._negative_number_matcher = re.compile(r"-\.?\d|-(?!-)[^,]*,")


@command(
    sources.add_data,
    sources.add_label,
    path("-o --output", "MODEL", "the file or store to write", required=True),
    flag(
        "--classes",
        "LIST",
        "the public class list: a,b,c or a b c, or a file with one a line; "
        "from_labels reads it from the private labels, which reveals those that occur",
        nargs="+",
    ),
    _allow_dashes_in_lists,
    flag("--group", "COL", "protect all the rows that share a value of this column"),
    flag("--class-weight", "WEIGHTS", "balanced, or such as fraud=30", nargs="+", action="extend"),
    *_TRAINING,
    flag("--steps", None, "in place of the method's own choice", type=int),
    switch("--no-scale-check", "train even if a few large columns would drown the others"),
    options.BUDGET,
    options.DEVICE,
    section(
        "public examples",
        path("--public", "FILE", "descriptions or rows like DATA's, which the model may reveal"),
        switch("--no-class-names", "with --text, do not take each class's name as an example"),
    ),
    section(
        "large data",
        path("--checkpoint", "DIR", "record each release here, to go on after an interruption"),
        one_of(
            path("--scratch", "DIR", "for nameless copies of the rows; default: MODEL's folder"),
            switch("--no-scratch", "keep no copy, and read DATA for every step, which is slower"),
        ),
    ),
    section(
        "removal",
        switch(
            "--removable",
            "make a store that keeps the rows and can forget them; it is not private for the "
            "rows that it keeps, and --epsilon, 1 by default, is that of each removal",
        ),
        flag("--id", "COL", "the column of ids; default: row numbers from 0"),
        flag("--loss", None, "default: logistic", choices=LOSSES),
        flag("--l2-reg", "L", "default: 1e-5", type=float),
        flag("--radius", "R", "the noise grows with it", type=float),
        options.SIGN,
    ),
)
def train(args: argparse.Namespace) -> None:
    if args.epsilon is None and not args.removable:
        raise argparse.ArgumentError(None, "the following arguments are required: --epsilon")
    model = _removable(args) if args.removable else _private(args)
    if args.classes == [FROM_LABELS]:
        args.classes, model.classes = None, FROM_LABELS
    if args.class_weight == ["balanced"]:
        model.class_weight = args.class_weight.pop()
    args.no_class_names = args.no_class_names or args.method not in (None, "auto")
    check_settings(model)
    with (
        launched_workers(args.backend, args.device) as workers,
        on_device(args.backend, args.device),
    ):
        is_store = container.is_store(args.data)
        if is_store and args.removable:
            raise ValueError(f"{args.data} is a store already; `refimpl add` gives it more rows")
        if workers.size > 1 and (is_store or args.removable):
            raise ValueError("a store is made and trained on in one process, not under torchrun")
        if isinstance(model, RemovableClassifier):
            _make_store(args, model)
        elif is_store:
            _train_on_store(args, model)
        else:
            _train_on_file(args, model, workers)


@command(*_TRAINING)
def demo(args: argparse.Namespace) -> None:
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    x, x_test, y, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)
    model = _private(args).set_params(classes=range(10)).fit(x, y)
    facts = {**output.exact_accuracy(model.score(x_test, y_test)), **output.guarantee(model)}
    output.show(args, {"data": "digits", **facts, "backend": args.backend})


def _private(args: argparse.Namespace) -> PrivateClassifier:
    options.refuse(args, ("id", "loss", "l2_reg", "radius"), "needs --removable")
    return PrivateClassifier(
        **options.given(args, ("epsilon", "delta", "method", "steps", "backend")),
        random_state=args.seed,
        progress=output.wants_progress(),
        check_scales=not vars(args).get("no_scale_check"),
    )


def _removable(args: argparse.Namespace) -> RemovableClassifier:
    private = "group", "method", "steps", "public", "budget", "no_scale_check"
    large = "checkpoint", "scratch", "no_scratch"
    options.refuse(args, (*private, *large), "does not go with --removable")
    settings = options.given(args, ("loss", "l2_reg", "epsilon", "delta", "radius", "backend"))
    return RemovableClassifier(**settings, signing_key=args.sign, random_state=args.seed)


def _make_store(args: argparse.Namespace, model: RemovableClassifier) -> None:
    request, embedder = _request(args), args.embedder or DEFAULT_EMBEDDER
    source = sources.open_data(args, request, embedder, for_store=True)
    require_vacant(args.output)
    model.fit(*source.whole(_name_classes(args, model, request.classes, source.first.labels)))
    source.record_columns(model, embedder)
    model.create_store(args.output)
    _show(args, model)


def _train_on_file(
    args: argparse.Namespace, model: PrivateClassifier, workers: ProcessGroup
) -> None:
    request, embedder = _request(args), args.embedder or DEFAULT_EMBEDDER
    source = sources.open_data(args, request, embedder, workers=workers)
    options.refuse(args, ("sign",), "needs --removable, or a store as DATA")
    with workers.together():
        if workers.is_leader:  # who alone pays, and writes
            _prepare(args, model, *source.files)
        classes = _name_classes(args, model, request.classes, source.first.labels)
    if args.checkpoint and args.text and args.classes and not (args.public or args.no_class_names):
        args.no_class_names = workers.gather(workers.is_leader and _began_without_names(args))[0]
    with workers.together():
        examples = _examples(args, classes, args.text, source.embed, request, source.first)
    if examples and workers.size > 1:  # two devices may embed one text differently in its last bit
        x, y = examples
        examples = WithNames(workers.from_leader(lambda: x), y, examples.names)
    try:
        model.fit(
            lambda: source.batches(classes),
            public=examples,
            checkpoint=args.checkpoint,
            scratch=request.scratch,
            distributed="torch" if workers.size > 1 else None,
        )
    except DifferentUnits as error:
        names = source.first.feature_names
        raise error.named(names) if names else error from None
    if workers.is_leader:
        source.record_columns(model, embedder)
        model.save(args.output)
        _show(args, model)


def _train_on_store(args: argparse.Namespace, estimator: PrivateClassifier) -> None:
    columns = "label", "labels", "text", "group", "features", "ignore"
    # A checkpoint would publish outside the ledger, and keep a hash of rows that are later erased.
    options.refuse(args, (*columns, "checkpoint", "scratch"), "does not go with a store")
    _prepare(args, estimator, args.data)
    editing = RemovableClassifier.editing(args.data, backend=args.backend, signing_key=args.sign)
    with editing as store:
        label = file_columns(store).get("label", UNNAMED)
        if estimator.classes is None and store.removal_report_.classes_public:
            estimator.classes = store.classes_
        classes = _name_classes(args, estimator, _class_names(args, label), store.classes_)
        has_text = args.embedder or file_columns(store).get("embedder")
        name, load = sources.embedder_for(store, args), functools.cache(Embedder)

        def embed(texts: list[str]) -> Array:
            device = embedder_device(args.backend, args.device)
            return load(name, output.wants_progress(), device)(texts)

        request = request_for(store, sources.request(args, label))
        examples = _examples(args, classes, has_text, embed, request, None)
        model = store.train_private(estimator, public=examples)
    (entry,) = store.certificate_.private_models
    try:
        model.save(args.output)
    except BaseException as error:
        error.add_note(f"certificate {entry.number} records the model, and its cost stays spent")
        raise
    _show(args, model, certificate=entry.number, weights_sha256=entry.weights_sha256)


def _prepare(args: argparse.Namespace, model: PrivateClassifier, *data: Path) -> None:
    """Open the budget, and make sure of the output before anything is spent."""
    model.budget = options.budget(args, paying_for=args.output)
    examples = [args.public, *shards(args.public)] if args.public else []
    lists = filter(os.path.isfile, args.classes or ())
    container.require_writable(args.output, *data, *examples, *lists)
    if args.checkpoint:
        is_inside = Path(os.path.realpath(args.checkpoint)).is_relative_to
        if is_inside(os.path.realpath(args.data)):
            raise ValueError(f"--checkpoint would be among the shards of {args.data}")
        if is_inside(os.path.realpath(args.output)):
            raise ValueError(f"cannot write {args.output}: --checkpoint makes it a folder")


def _request(args: argparse.Namespace) -> Selection:
    if args.text:
        options.refuse(args, ("features",), "does not go with --text")
    elif args.embedder:
        raise ValueError("--embedder needs --text, the column to embed")
    # The system's temporary folder is often held in memory, so it is the second choice.
    beside = Path(os.path.realpath(args.output)).parent
    scratch = args.scratch or (beside if os.access(beside, os.W_OK) else tempfile.gettempdir())
    return sources.request(
        args,
        args.label or UNNAMED,
        group=args.id if args.removable else args.group,
        scratch=None if args.no_scratch else Path(scratch),
        keep_sparse=not args.removable,
        classes=_class_names(args, args.label),
    )


def _class_names(args: argparse.Namespace, label: str | None) -> tuple[str, ...]:
    return class_lists.class_names(args.classes, label, args.encoding) if args.classes else ()


def _name_classes(
    args: argparse.Namespace, model: Classifier, names: tuple[str, ...], like: Array
) -> Array:
    """Set --classes and --class-weight, in the type of the labels `like`. Returns the list."""
    if args.classes:
        model.classes = class_lists.public_classes(names, like)
    classes = listed_classes(model.classes)
    names = names or (() if classes is None else tuple(map(str, classes.tolist())))
    if weights := class_lists.weight_pairs(args.class_weight or [], names):
        model.class_weight = class_lists.weights_by_class(weights, classes, like)
    return classes


def _examples(
    args: argparse.Namespace,
    classes: Array,
    has_text: object,
    embed: Callable[[list[str]], Array],
    request: Selection,
    like: Data | None,
) -> WithNames | None:
    """The embedded names of the classes, and then the rows of --public."""
    wanted = has_text and classes is not None and not args.no_class_names
    names = class_lists.name_texts(classes) if wanted else {}
    parts = [(embed(list(names.values())), classes[list(names)])] if names else []
    if args.public:
        parts.append(read_examples(args.public, request, like, classes, embed))
    if not parts:
        return None
    if (width := parts[-1][0].shape[1]) != (embedded := parts[0][0].shape[1]):
        raise ValueError(f"{args.public} has width {width}, but the embedder gives {embedded}")
    x, y = map(np.concatenate, zip(*parts, strict=True))
    return WithNames(x, y, len(names))


def _began_without_names(args: argparse.Namespace) -> bool:
    """A checkpoint goes on as it began. The fit itself reports a damaged one."""
    with suppress(OSError, ValueError, KeyError):
        start = container.read(args.checkpoint / "start.safetensors")
        if start.sections["config"].get("public_examples") is None:
            output.note(f"the fit in {args.checkpoint} began without class names, and goes on so")
            return True
    return False


def _show(args: argparse.Namespace, model: Classifier, **more: Any) -> None:
    facts = {"model": str(args.output), **output.guarantee(model)}
    if args.public and not facts["public_examples"]:
        output.note(f"{args.public} was not used: the private rows need no help, or disagree")
    output.show(args, {**facts, "backend": facts.get("backend", args.backend), **more})
