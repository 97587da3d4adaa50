"""Print a model's class for each row of a data file."""

import argparse
import csv
import io
import json
import sys
from pathlib import Path
from typing import Any

from refimpl.cli import options, output, sources
from refimpl.container import write_atomically


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_data(parser)
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="write to this file")
    parser.add_argument(
        "--proba", action="store_true", help="give CSV with each class's probability too"
    )
    options.add_backend(parser)


def run(args: argparse.Namespace) -> None:
    model = sources.load_classifier(args)
    if args.output:
        output.check_writable(args.output, args.model, args.data)
    x, _ = sources.read_for_model(model, args, label=None)
    result = {"predictions": model.predict(x).tolist()}
    if args.proba:
        result["classes"] = model.classes_.tolist()
        result["probabilities"] = model.predict_proba(x).tolist()

    if args.json:
        text = json.dumps(result) + "\n"
    elif args.proba:
        text = _table(**result)
    else:
        text = "".join(f"{label}\n" for label in result["predictions"])
    if args.output:
        write_atomically(args.output, text.encode())
    else:
        sys.stdout.write(text)


def _table(predictions: list[Any], classes: list[Any], probabilities: list[list[float]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["prediction", *classes])
    for label, row in zip(predictions, probabilities, strict=True):
        writer.writerow([label, *(f"{p:.6g}" for p in row)])
    return text.getvalue()
