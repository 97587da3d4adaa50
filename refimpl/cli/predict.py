"""`predict`. It goes through a plain head, since scikit-learn takes a second to import."""

import argparse
import codecs
import shutil
import sys

import numpy as np

from refimpl import container
from refimpl.cli import options, sources
from refimpl.cli.options import command, flag, path, switch
from refimpl.dispatch.devices import on_device
from refimpl.io import predictions, saved


@command(
    options.MODEL,
    sources.add_data,
    path("-o --output", "FILE", "write as its name says: .csv, .tsv, .json, .jsonl, .parquet, .gz"),
    switch("--proba", "give CSV with each class's probability too"),
    flag("--id", "COL", "give CSV with this column of DATA too, exactly as it is there"),
    flag(
        "--threshold",
        "P",
        "abstain where the confidence is below P; with several labels a row, give those from P on",
        type=options.probability,
    ),
    switch("--spreadsheet", "give CSV that marks labels such as 007 as text, like formulas"),
    options.BACKEND,
    options.DEVICE,
)
def predict(args: argparse.Namespace) -> None:
    head = saved.head_in(saved.read(args.model), args.backend)
    if head.classes is None:
        options.refuse(args, ("proba", "threshold"), "needs a classifier, not a regressor")
    source = sources.open_data_for(head, args, args.id, verbatim_ids=args.id is not None)
    head.embedder, head.feature_names = sources.embedder_for(head, args), None  # the reader's job
    if args.output:
        container.require_writable(args.output, args.model, *source.files)
    args.id = args.id or source.path_column
    classes = np.empty(0) if head.classes is None else head.classes
    layout = predictions.Layout(_format(args), classes, args.id, args.spreadsheet, head.multilabel)
    rows = source.batches(head.classes, head.width)
    batches = predictions.predicted(head, rows, args.proba, args.threshold)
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
