"""Print a model's class for each row of a data file."""

import argparse
import codecs
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from refimpl.cli import options, output, placement, sources
from refimpl.io import writers
from refimpl.io.predictions import predicted

_PROBABILITIES_AT_A_TIME = 2**20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_data(parser)
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="write to this file, as its name says: .csv, .tsv, .json, .jsonl, .parquet, and .gz",
    )
    parser.add_argument(
        "--proba", action="store_true", help="give CSV with each class's probability too"
    )
    parser.add_argument(
        "--id", metavar="COL", help="give CSV with this column of DATA too, exactly as it is there"
    )
    parser.add_argument(
        "--threshold",
        type=_probability,
        metavar="P",
        help="abstain where the likeliest class has a probability below P, and mark those rows",
    )
    parser.add_argument(
        "--spreadsheet",
        action="store_true",
        help="give CSV in which labels such as 007 are marked as text, as formulas always are",
    )
    options.add_backend(parser)
    options.add_device(parser)


def run(args: argparse.Namespace) -> None:
    model = sources.open_model(args)
    source = sources.open_data_for(model, args, None, args.id, verbatim_ids=args.id is not None)
    if args.output:
        output.check_writable(args.output, args.model, *source.files)
    layout = writers.Layout(_format(args), model.classes_.tolist(), args.id, args.spreadsheet)
    batches = predicted(model, source, args.proba, args.threshold, _PROBABILITIES_AT_A_TIME)
    with placement.on_device(args), writers.written(layout, batches) as result:
        if args.output:
            writers.save(result, args.output)
        else:
            try:
                shutil.copyfileobj(codecs.getreader("utf-8")(result), sys.stdout)
            except UnicodeEncodeError as error:
                raise ValueError(
                    f"standard output is {error.encoding}, which cannot show every label or id; "
                    "write to a file with -o"
                ) from error


def _format(args: argparse.Namespace) -> str:
    named = writers.format_named(args.output) if args.output else None
    if named is None:
        is_table = args.proba or args.spreadsheet or (args.id, args.threshold) != (None, None)
        return "json" if args.json else "csv" if is_table else "lines"
    if args.json and named not in ("json", "jsonl"):
        raise ValueError(f"cannot write {args.output} with --json; name a .json file")
    if args.spreadsheet and not args.json and named not in ("csv", "tsv"):
        raise ValueError(f"cannot write {args.output} with --spreadsheet; name a .csv file")
    return named


def _probability(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (value := float(text)) <= 1:
            return value
    raise argparse.ArgumentTypeError(f"{text!r} is not a probability from 0 to 1, such as 0.8")
