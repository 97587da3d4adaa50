"""`train`, on a data file or on a store, and `demo`."""

import argparse
import os
import re
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import refimpl
from refimpl import container
from refimpl.algorithms import METHODS
from refimpl.algorithms.descent_to_delete import LOSSES
from refimpl.cli import options, output, sources
from refimpl.cli.options import command, flag, one_of, path, section, switch
from refimpl.dispatch import Array, ProcessGroup
from refimpl.dispatch.devices import launched_workers, on_device
from refimpl.inputs.ids import is_id_name
from refimpl.inputs.labels import FROM_LABELS, listed_classes
from refimpl.io import class_lists
from refimpl.io.declarations import declarations
from refimpl.io.files import shards
from refimpl.io.selection import UNNAMED, Names, Selection
from refimpl.io.source import Source, read_examples, request_for
from refimpl.linear.estimator import check_settings, declared_columns, file_columns, head_of
from refimpl.linear.head import Head

_OF_CLASSES = "label", "multilabel", "classes", "class_weight", "method", "steps", "public"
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
    switch("--multilabel", "the column of --label lists a row's labels, as a;b or in brackets"),
    flag("--target", "COL", "predict this column of numbers, in place of a --label"),
    flag(
        "--columns",
        "DECLARATION",
        "public bounds or categories, such as age=18..90 plan=free,paid; or a file with one a line",
        nargs="+",
        action="extend",
    ),
    flag(
        "--group",
        "COL",
        "protect all the rows that share this column's value; a store forgets them together",
    ),
    flag("--class-weight", "WEIGHTS", "balanced, or such as fraud=30", nargs="+", action="extend"),
    *_TRAINING,
    flag("--steps", None, "in place of the method's own choice", type=int),
    path("--start", "MODEL", "go on from this private model, and by default read DATA as it did"),
    options.BUDGET,
    options.DEVICE,
    section(
        "public examples",
        path("--public", "FILE", "descriptions or rows like DATA's, which the model may reveal"),
        switch("--no-class-names", "with texts, do not take each class's name as an example"),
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
        flag("--id", "COL", "the column of ids; default: row numbers from 0, or the images' paths"),
        flag("--loss", None, "default: logistic", choices=LOSSES),
        flag("--l2-reg", "L", "default: 1e-5", type=float),
        flag("--radius", "R", "the noise grows with it", type=float),
        options.SIGN,
    ),
)
def train(args: argparse.Namespace) -> None:
    if args.epsilon is None and not args.removable:
        raise argparse.ArgumentError(None, "the following arguments are required: --epsilon")
    args.label = list(dict.fromkeys(args.label))
    if args.start and not args.removable:
        from refimpl.training.start import Start

        args.start = sources.open_model(args.start)
        _follow_start(args, Start.of(args.start, type(args.start).__name__).head)
    model = _removable(args) if args.removable else _private(args)
    if args.classes == [FROM_LABELS]:
        args.classes, model.classes = None, FROM_LABELS
    if args.class_weight == ["balanced"]:
        model.class_weight = args.class_weight.pop()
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
        if args.removable:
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
    facts = {**output.exact({"accuracy": model.score(x_test, y_test)}), **output.guarantee(model)}
    output.show(args, {"data": "digits", **facts, "backend": args.backend})


def _follow_start(args: argparse.Namespace, head: Head) -> None:
    """Fill in the flags that say how to read DATA. A store knows that itself."""
    if container.is_store(args.data):
        return
    known = head.columns
    if not (args.label or args.target):
        args.label = known.get("label_columns") or [*filter(None, [known.get("label")])]
        args.target = known.get("target")
    if head.classes is not None and not (args.target or args.label[1:]):
        args.classes = args.classes or [*map(str, head.classes.tolist())]
        args.multilabel = args.multilabel or head.multilabel or None
    if args.start.privacy_report_.unit == "group":
        args.group = args.group or known.get("group") or known.get("id")
    if not (args.images or args.features):
        read = request_for(head, Selection(texts=tuple(args.text)))
        args.text, args.images = [*read.texts], read.images or None
        args.features = [] if args.ignore and read.features else [*(read.features or read.texts)]


def _private(args: argparse.Namespace) -> Any:
    options.refuse(args, ("id", "loss", "l2_reg", "radius"), "needs --removable")
    settings = options.given(args, ("epsilon", "delta", "method", "steps", "backend"))
    settings |= {"random_state": args.seed, "progress": output.wants_progress()}
    if vars(args).get("target"):
        options.refuse(args, _OF_CLASSES, "does not go with --target")
        return refimpl.PrivateRegressor(**settings)
    return refimpl.PrivateClassifier(**settings, class_names=not vars(args).get("no_class_names"))


def _removable(args: argparse.Namespace) -> Any:
    private = "method", "steps", "public", "start", "budget", "target", "multilabel"
    large = "checkpoint", "scratch", "no_scratch"
    options.refuse(args, (*private, *large), "does not go with --removable")
    if args.label[1:]:
        raise argparse.ArgumentError(None, "--removable takes one --label")
    if args.id is None and not args.images:
        options.refuse(
            args, ("group",), "needs --id too; to forget only whole people, use --id alone"
        )
    settings = options.given(args, ("loss", "l2_reg", "epsilon", "delta", "radius", "backend"))
    return refimpl.RemovableClassifier(**settings, signing_key=args.sign, random_state=args.seed)


def _make_store(args: argparse.Namespace, model: Any) -> None:
    from refimpl.removal.store import require_vacant

    source = _open(args, model, for_store=True)
    require_vacant(args.output)
    classes = _name_classes(args, model, source.selection.classes, source.first.labels)
    x, y, ids, groups = source.whole(classes)
    model.fit(x, y, ids, groups=groups)
    _record_columns(model, source)
    model.create_store(args.output)
    _show(args, model)


def _open(args: argparse.Namespace, model: Any, **more: Any) -> Source:
    declared = declarations(args.columns or []) or declared_columns(args.start or model) or {}
    categorical = tuple(name for name, value in declared.items() if isinstance(value, list))
    if declared:
        options.refuse(args, ("public",), "does not go with --columns")
    request = replace(_request(args, model), as_table=not args.public, categorical=categorical)
    source = sources.open_data(args, request, **more)
    _name_columns(args, model, source, declared)
    return source


def _train_on_file(args: argparse.Namespace, model: Any, workers: ProcessGroup) -> None:
    request = (source := _open(args, model, workers=workers)).selection
    options.refuse(args, ("sign",), "needs --removable, or a store as DATA")
    classes, more = None, {}
    with workers.together():
        if workers.is_leader:  # who alone pays, and writes
            _prepare(args, model, *source.files)
        if request.answer == "class":
            classes = _name_classes(args, model, request.classes, source.first.labels)
        elif request.answer == "classes":
            classes = _name_labels(args, model, request)
        if args.public:
            more["public"] = read_examples(args.public, source.selection, source.first, classes)
    model.fit(
        lambda: source.batches(classes),
        start=args.start,
        checkpoint=args.checkpoint,
        scratch=request.scratch,
        distributed="torch" if workers.size > 1 else None,
        **more,
    )
    if workers.is_leader:
        _record_columns(model, source)
        model.save(args.output)
        _show(args, model)


def _train_on_store(args: argparse.Namespace, estimator: Any) -> None:
    columns = "label", "labels", "text", "images", "group", "features", "ignore"
    # A checkpoint would publish outside the ledger, and keep a hash of rows that are later erased.
    others = "target", "multilabel", "checkpoint", "scratch"
    options.refuse(args, (*columns, *others), "does not go with a store")
    _prepare(args, estimator, args.data)
    settings = {"backend": args.backend, "signing_key": args.sign}
    with refimpl.RemovableClassifier.editing(args.data, **settings) as store:
        label = file_columns(store).get("label", UNNAMED)
        if estimator.classes is None and store.removal_report_.classes_public:
            estimator.classes = store.classes_
        classes = _name_classes(args, estimator, _class_names(args, label), store.classes_)
        if args.columns:
            if store.encoding_ is None:
                raise ValueError(f"{args.data} holds vectors, so it takes no --columns")
            estimator.columns = declarations(args.columns)
        estimator.embedder = sources.embedder_for(head_of(store), args)
        request = request_for(head_of(store), replace(sources.request(args), label=label))
        request = replace(request, as_table=False, widths=())  # examples hold numbers only
        examples = args.public and read_examples(args.public, request, None, classes)
        model = store.train_private(estimator, public=examples, start=args.start)
    (entry,) = store.certificate_.private_models
    try:
        model.save(args.output)
    except BaseException as error:
        error.add_note(f"certificate {entry.number} records the model, and its cost stays spent")
        raise
    _show(args, model, certificate=entry.number, weights_sha256=entry.weights_sha256)


def _prepare(args: argparse.Namespace, model: Any, *data: Path) -> None:
    """Open the budget, and make sure of the output before anything is spent."""
    model.budget = options.budget(args, paying_for=args.output)
    examples = [args.public] if args.public else []
    with suppress(ValueError):  # a folder of images has no shards, and reading names other faults
        examples += shards(args.public) if args.public else []
    lists = filter(os.path.isfile, [*(args.classes or ()), *(args.columns or ())])
    container.require_writable(args.output, *data, *examples, *lists)
    if args.checkpoint:
        is_inside = Path(os.path.realpath(args.checkpoint)).is_relative_to
        if is_inside(os.path.realpath(args.data)):
            raise ValueError(f"--checkpoint would be among the shards of {args.data}")
        if is_inside(os.path.realpath(args.output)):
            raise ValueError(f"cannot write {args.output}: --checkpoint makes it a folder")


def _request(args: argparse.Namespace, model: Any) -> Selection:
    if args.text and len({*args.text, *args.features}) > 1:
        options.refuse(args, ("public",), "takes a --text only alone")
    if args.text or args.images:
        model.embedder = sources.embedder(args)
    elif args.embedder:
        raise ValueError("--embedder needs --text, the column to embed, or --images")
    if args.images and not (
        args.target or args.removable or args.classes or model.classes or args.label[1:]
    ):
        raise ValueError(
            "a private fit needs --classes, the public list of every possible label, since a "
            "subfolder or a label can show that one person is there. With --classes from_labels "
            "the model reveals which occur"
        )
    answer: Any = (
        "number" if args.target else "classes" if args.multilabel or args.label[1:] else "class"
    )
    # The system's temporary folder is often held in memory, so it is the second choice.
    beside = Path(os.path.realpath(args.output)).parent
    scratch = args.scratch or (beside if os.access(beside, os.W_OK) else tempfile.gettempdir())
    return sources.request(
        args,
        answer=answer,
        group=args.id if args.removable else args.group,
        owner=args.group if args.removable else None,
        scratch=None if args.no_scratch else Path(scratch),
        keep_sparse=True,
        classes=_class_names(args, *args.label) if answer == "class" else (),
    )


def _class_names(args: argparse.Namespace, label: str | None = None) -> tuple[str, ...]:
    return class_lists.class_names(args.classes, label, args.encoding) if args.classes else ()


def _name_classes(
    args: argparse.Namespace, model: Any, names: tuple[str, ...], like: Array
) -> Array:
    """Set --classes and --class-weight, in the type of the labels `like`. Returns the list."""
    if args.classes:
        model.classes = class_lists.public_classes(names, like)
    classes = listed_classes(model.classes)
    names = names or (() if classes is None else tuple(map(str, classes.tolist())))
    if weights := class_lists.weight_pairs(args.class_weight or [], names):
        model.class_weight = class_lists.weights_by_class(weights, classes, like)
    return classes


def _name_labels(args: argparse.Namespace, model: Any, request: Selection) -> Array:
    """With several labels a row, the columns of --label or the list of --classes, in its order."""
    options.refuse(args, ("class_weight",), "does not go with several labels a row")
    if request.label_columns:
        options.refuse(
            args, ("classes",), "does not go with several --label, which are the classes"
        )
    elif not args.classes:
        raise ValueError("--multilabel needs --classes, the public list of every possible label")
    model.classes = list(request.label_columns or _class_names(args, request.label))
    return np.array(model.classes)


def _name_columns(
    args: argparse.Namespace, model: Any, source: Source, declared: dict[str, Any]
) -> None:
    """Set --text and --columns, as the header spells them."""
    if (names := source.first.feature_names) is None:
        options.refuse(args, ("columns",), "needs a table with columns of numbers or categories")
        return
    find = Names(args.data, names, "feature").find
    model.text = [names[find(name)] for name in args.text] or None
    model.columns = {names[find(name)]: value for name, value in declared.items()} or None
    if not (args.group or args.removable) and any(map(is_id_name, names)):
        model.unit = "row"  # --features has vouched for it


def _record_columns(model: Any, source: Source) -> None:
    file_columns(model).update(source.columns())
    if source.first.feature_names is not None:
        model.feature_names_in_ = np.array(source.first.feature_names, dtype=object)


def _show(args: argparse.Namespace, model: Any, **more: Any) -> None:
    facts = {"model": str(args.output), **output.guarantee(model)}
    if getattr(model, "encoding_", None) and len(columns := model.encoding_.columns) < 64:
        facts["features"] = [column.name for column in columns]
    if args.public and not facts["public_examples"]:
        output.note(f"{args.public} was not used: the private rows need no help, or disagree")
    output.show(args, {**facts, "backend": facts.get("backend", args.backend), **more})
