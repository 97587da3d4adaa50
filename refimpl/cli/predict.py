"""`predict` and `evaluate`: running a model on a data file."""

import argparse
import codecs
import io
import math
import os
import shutil
import sys
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from refimpl import Estimate, PrivateClassifier, PrivateScore, container
from refimpl.cli import options, output, sources
from refimpl.cli.options import command, flag, one_of, path, section, switch
from refimpl.dispatch.devices import on_device
from refimpl.io import predictions
from refimpl.io.selection import UNNAMED, MissingColumn, flag_with
from refimpl.linear.head import file_columns
from refimpl.training.evaluation import THRESHOLDS

_PROBABILITIES_AT_A_TIME = 2**20
_THRESHOLDS = ",".join(map(str, THRESHOLDS))


def _probability(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (value := float(text)) <= 1:
            return value
    raise argparse.ArgumentTypeError(f"{text!r} is not a probability from 0 to 1, such as 0.8")


def _thresholds(text: str) -> list[float]:
    return [] if text == "none" else [*map(_probability, text.split(","))]


@command(
    options.MODEL,
    sources.add_data,
    path("-o --output", "FILE", "write as its name says: .csv, .tsv, .json, .jsonl, .parquet, .gz"),
    switch("--proba", "give CSV with each class's probability too"),
    flag("--id", "COL", "give CSV with this column of DATA too, exactly as it is there"),
    flag("--threshold", "P", "abstain where the confidence is below P", type=_probability),
    switch("--spreadsheet", "give CSV that marks labels such as 007 as text, like formulas"),
    options.BACKEND,
    options.DEVICE,
)
def predict(args: argparse.Namespace) -> None:
    model = sources.open_model(args)
    source = sources.open_data_for(model, args, None, args.id, verbatim_ids=args.id is not None)
    if args.output:
        container.require_writable(args.output, args.model, *source.files)
    layout = predictions.Layout(_format(args), model.classes_.tolist(), args.id, args.spreadsheet)
    batches = predictions.predicted(
        model, source, args.proba, args.threshold, _PROBABILITIES_AT_A_TIME
    )
    with on_device(args.backend, args.device), predictions.written(layout, batches) as result:
        if args.output:
            predictions.save(result, args.output)
        else:
            try:
                shutil.copyfileobj(codecs.getreader("utf-8")(result), sys.stdout)
            except UnicodeEncodeError as error:
                raise ValueError(
                    f"standard output is {error.encoding}, which cannot show every label or id; "
                    "write to a file with -o"
                ) from error


def _format(args: argparse.Namespace) -> str:
    named = predictions.format_named(args.output) if args.output else None
    if named is None:
        is_table = args.proba or args.spreadsheet or (args.id, args.threshold) != (None, None)
        return "json" if args.json else "csv" if is_table else "lines"
    if args.json and named not in ("json", "jsonl"):
        raise ValueError(f"cannot write {args.output} with --json; name a .json file")
    if args.spreadsheet and not args.json and named not in ("csv", "tsv"):
        raise ValueError(f"cannot write {args.output} with --spreadsheet; name a .csv file")
    return named


@command(
    options.MODEL,
    sources.add_data,
    sources.add_label,
    options.BACKEND,
    options.DEVICE,
    section(
        "private figures",
        flag("--epsilon", None, "spend this on figures that are private for DATA", type=float),
        flag("--delta", None, "default: the model's, or less for many people", type=float),
        options.BUDGET,
        one_of(
            flag("--group", "COL", "protect the rows that share its value; default: the model's"),
            switch("--no-group", "protect single rows, though the model was trained with --group"),
        ),
        flag("--thresholds", "LIST", f"or none; default: {_THRESHOLDS}", type=_thresholds),
        options.SEED,
    ),
)
def evaluate(args: argparse.Namespace) -> None:
    if args.epsilon is not None:
        _evaluate_privately(args)
        return
    private = ("delta", "budget", "group", "no_group", "thresholds", "seed")
    options.refuse(args, private, "needs --epsilon")
    model = sources.open_model(args)
    source = sources.open_data_for(model, args, args.label or UNNAMED)
    with on_device(args.backend, args.device):
        accuracy = model.score(source.batches(model.classes_, model.n_features_in_))
    facts = {**output.exact_accuracy(accuracy), **output.guarantee(model)}
    output.show(args, {**facts, "backend": args.backend})


def _evaluate_privately(args: argparse.Namespace) -> None:
    _require_output()
    budget = options.budget(args, paying_for=args.model)
    model = sources.open_model(args)
    if not isinstance(model, PrivateClassifier):
        raise ValueError(f"{args.model} is a removable model, but --epsilon needs a private one")
    group = None if args.no_group else args.group or file_columns(model).get("group")
    try:
        source = sources.open_data_for(model, args, args.label or UNNAMED, group, private=True)
    except MissingColumn as error:
        if args.group or error.name != group:
            raise
        raise ValueError(
            f"{error}. The model was trained with {flag_with('--group', group)}: name this file's "
            "column of people with --group, or pass --no-group to protect single rows"
        ) from error
    with on_device(args.backend, args.device):
        score = model.private_score(
            source.batches(model.classes_, model.n_features_in_),
            epsilon=args.epsilon,
            delta=args.delta,
            unit="row" if args.no_group else None,
            budget=budget,
            thresholds=THRESHOLDS if args.thresholds is None else args.thresholds,
            random_state=args.seed,
        )
    terms = {name: getattr(score, name) for name in ("epsilon", "delta", "unit", "seeded")}
    if args.json:
        output.show(args, {**_figures(score), **terms, "model": output.guarantee(model)})
    else:
        _show_tables(args, score, terms)


def _require_output() -> None:
    """The figures are printed and not saved, so nothing is spent if they cannot be."""
    with suppress(OSError):
        if sys.stdout.writable():
            with suppress(io.UnsupportedOperation):  # it is no file
                os.write(sys.stdout.fileno(), b"")
            return
    raise ValueError("cannot write the figures: standard output is closed or full")


def _figures(score: PrivateScore) -> dict[str, Any]:
    def numbers(estimate: Estimate) -> dict[str, float | None]:  # JSON has no NaN
        return {name: None if math.isnan(v) else v for name, v in asdict(estimate).items()}

    accuracy = numbers(score.accuracy)
    return {
        "accuracy": accuracy.pop("value"),
        **{f"accuracy_{name}": end for name, end in accuracy.items()},
        "accuracy_private": True,
        "recall": [{"class": name, **numbers(e)} for name, e in score.recall.items()],
        "coverage": [{"threshold": t, **numbers(e)} for t, e in score.coverage.items()],
        "precision": [{"threshold": t, **numbers(e)} for t, e in score.precision.items()],
        "confidence": score.confidence,
    }


def _show_tables(args: argparse.Namespace, score: PrivateScore, terms: dict[str, Any]) -> None:
    accuracy = score.accuracy
    facts = {
        "accuracy": str(accuracy).strip(),
        "on_new_people": f"{accuracy.population_low:.3f} to {accuracy.population_high:.3f}",
        "accuracy_private": True,
        **terms,
        "note": f"the intervals hold with {score.confidence:.0%} probability; "
        "epsilon is the cost of these figures, and each run spends it again",
    }
    output.show(args, facts)
    rows = ((at, str(found), str(score.precision[at])) for at, found in score.coverage.items())
    output.table(("threshold", "coverage", "precision"), rows)
    output.table(("recall", "class"), ((str(e), str(name)) for name, e in score.recall.items()))
