"""Measure a model's accuracy on a labelled file. The figure is not private for that file."""

import argparse

from refimpl.cli import options, output, sources
from refimpl.io.npz import DEFAULT_LABEL
from refimpl.io.readers import is_npz


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_data(parser)
    options.add_label(parser)
    options.add_backend(parser)


def run(args: argparse.Namespace) -> None:
    model = sources.load_classifier(args)
    label = args.label or model._columns.get("label") or (is_npz(args.data) and DEFAULT_LABEL)
    if not label:
        raise ValueError("name the column of labels with --label")
    x, labels = sources.read_for_model(model, args, label)
    output.show(
        args,
        {"accuracy": model.score(x, labels), **output.guarantee(model), "backend": args.backend},
    )
