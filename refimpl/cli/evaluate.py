"""`evaluate`: measuring a model on labelled rows, exactly or privately."""

import argparse
import io
import math
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import numpy as np

from refimpl import Estimate, PrivateScore, container, plots
from refimpl.cli import options, output, sources
from refimpl.cli.options import command, flag, one_of, path, section, switch
from refimpl.dispatch.devices import on_device
from refimpl.inputs.batches import Batch
from refimpl.io import saved
from refimpl.io.selection import MissingColumn, flag_with
from refimpl.linear.head import Head
from refimpl.training.report import THRESHOLDS

_MAIN = "accuracy", "auc", "r2", "rmse", "mae"
_CURVES = {
    **dict.fromkeys(("recall", "label_precision"), "class"),
    **dict.fromkeys(
        ("coverage", "precision", "positive_precision", "positive_recall"), "threshold"
    ),
    "calibration": "span",
}
"""What each is indexed by."""
_THRESHOLDS = ",".join(map(str, THRESHOLDS))


def _thresholds(text: str) -> list[float]:
    return [] if text == "none" else [*map(options.probability, text.split(","))]


@command(
    options.MODEL,
    sources.add_data,
    sources.add_label,
    flag("--target", "COL", "a regressor's column of true values; default: the model's"),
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
        path("--plot", "FILE", "with two classes, draw their figures in a .png, .svg or .pdf"),
        options.SEED,
    ),
)
def evaluate(args: argparse.Namespace) -> None:
    if args.epsilon is not None:
        _evaluate_privately(args)
        return
    private = ("delta", "budget", "group", "no_group", "thresholds", "plot", "seed")
    options.refuse(args, private, "needs --epsilon")
    head = saved.head_in(contents := saved.read(args.model), args.backend)
    source = sources.open_data_for(head, args)
    head.embedder, head.feature_names = sources.embedder_for(head, args), None  # the reader's job
    with on_device(args.backend, args.device):
        figures = _exact_figures(head, source.batches(head.classes, head.width))
    facts = {**output.exact(figures), **sources.saved_guarantee(contents, head)}
    output.show(args, {**facts, "backend": args.backend})


def _exact_figures(head: Head, batches: Iterable[Batch]) -> dict[str, float | None]:
    pairs = ((head.predict(batch.x), batch.y) for batch in batches)
    found, true = map(np.concatenate, zip(*pairs, strict=True))
    if head.classes is None:
        errors = found - (true := true.astype(np.float64))
        squared, spread = float(np.mean(errors**2)), float(np.var(true))
        r2 = 1 - squared / spread if spread else None
        return {"r2": r2, "rmse": squared**0.5, "mae": float(np.abs(errors).mean())}
    if not head.multilabel:
        return {"accuracy": float(np.mean(found == true))}
    right, given = float(np.sum(found * true)), float(found.sum() + true.sum())
    accuracy = float((found == true).all(axis=1).mean())
    return {"accuracy": accuracy, "micro_f1": 2 * right / given if given else None}


def _evaluate_privately(args: argparse.Namespace) -> None:
    from refimpl.linear.estimator import (
        head_of,  # with scikit-learn, which exact figures do without
    )

    _require_output()
    budget = options.budget(args, paying_for=args.model)
    head = head_of(model := sources.open_model(args.model, args.backend))
    model.embedder_ = sources.embedder_for(head, args)
    if not hasattr(model, "private_score"):
        raise ValueError(f"{args.model} is a removable model, but --epsilon needs a private one")
    if head.classes is None or head.multilabel:
        options.refuse(args, ("thresholds",), "needs a model that gives one class a row")
    if not head.is_binary:
        options.refuse(args, ("plot",), "needs a model with two classes")
    group = None if args.no_group else args.group or head.columns.get("group")
    try:
        source = sources.open_data_for(head, args, group, private=True)
    except MissingColumn as error:
        if args.group or error.name != group:
            raise
        raise ValueError(
            f"{error}. The model was trained with {flag_with('--group', group)}: name this file's "
            "column of people with --group, or pass --no-group to protect single rows"
        ) from error
    if args.plot:
        plots.require_savable(args.plot)
        container.require_writable(args.plot, args.model, *source.files)
    with on_device(args.backend, args.device):
        score = model.private_score(
            source.batches(head.classes, head.width),
            epsilon=args.epsilon,
            delta=args.delta,
            unit="row" if args.no_group else None,
            budget=budget,
            random_state=args.seed,
            **({} if args.thresholds is None else {"thresholds": args.thresholds}),
        )
    terms = {name: getattr(score, name) for name in ("epsilon", "delta", "unit", "seeded")}
    if args.json:
        output.show(args, {**_figures(score), **terms, "model": output.guarantee(model)})
    else:
        _show_tables(args, score, terms)
    if args.plot:
        score.plot(args.plot)


def _require_output() -> None:
    """The figures are printed and not saved, so nothing is spent if they cannot be."""
    with suppress(OSError):
        if sys.stdout.writable():
            with suppress(io.UnsupportedOperation):  # it is no file
                os.write(sys.stdout.fileno(), b"")
            return
    raise ValueError("cannot write the figures: standard output is closed or full")


def _main_figures(score: Any) -> dict[str, Estimate]:
    return {name: getattr(score, name) for name in _MAIN if getattr(score, name, None)}


def _figures(score: Any) -> dict[str, Any]:
    def numbers(estimate: Estimate) -> dict[str, float | None]:  # JSON has no NaN
        return {name: None if math.isnan(v) else v for name, v in asdict(estimate).items()}

    figures: dict[str, Any] = {}
    for name, estimate in _main_figures(score).items():
        figures |= {
            f"{name}_{end}".removesuffix("_value"): v for end, v in numbers(estimate).items()
        }
        figures[f"{name}_private"] = True
    for name, key in _CURVES.items() if isinstance(score, PrivateScore) else ():
        if (curve := getattr(score, name)) or name in ("coverage", "precision"):
            figures[name] = [{key: at, **numbers(estimate)} for at, estimate in curve.items()]
    return figures | {"confidence": score.confidence}


def _show_tables(args: argparse.Namespace, score: Any, terms: dict[str, Any]) -> None:
    (name, main), *others = _main_figures(score).items()
    facts = {
        name: str(main).strip(),
        "on_new_people": f"{main.population_low:.3f} to {main.population_high:.3f}",
        **{other: f"{e.value:.4g} ({e.low:.4g} to {e.high:.4g})" for other, e in others},
        f"{name}_private": True,
        **terms,
        "note": f"the intervals hold with {score.confidence:.0%} probability; "
        "epsilon is the cost of these figures, and each run spends it again",
    }
    output.show(args, facts)
    if not isinstance(score, PrivateScore):
        return
    rows = ((at, str(found), str(score.precision[at])) for at, found in score.coverage.items())
    output.table(("threshold", "coverage", "precision"), rows)
    asked = (at for at in score.coverage if at in score.positive_recall)
    rows = ((at, str(score.positive_precision[at]), str(score.positive_recall[at])) for at in asked)
    output.table(("positive from", "precision", "recall"), rows)
    spans = ((f"{low:.3g} to {high:.3g}", str(e)) for (low, high), e in score.calibration.items())
    output.table(("probability", "share of positives"), spans)
    for title, by_class in ("recall", score.recall), ("precision", score.label_precision):
        output.table((title, "class"), ((str(e), str(label)) for label, e in by_class.items()))
