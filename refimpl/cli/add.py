"""Put new rows into a store and its model, and print the certificate."""

import argparse
import warnings

from refimpl import RemovableClassifier
from refimpl.cli import editing, options, output, placement, sources
from refimpl.data.inputs import class_indices
from refimpl.io.data import UNNAMED
from refimpl.io.source import Source
from refimpl.linear.head import file_columns
from refimpl.removal.additions import copies
from refimpl.removal.estimator import note_ignored_index, state_of
from refimpl.removal.ids import Id, as_stored, each_id
from refimpl.removal.ledger import forgotten


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_store(parser)
    options.add_data(parser)
    options.add_label(parser)
    parser.add_argument("--id", metavar="COL", help="the column of ids; default: the store's")
    parser.add_argument(
        "--returning",
        metavar="ID",
        action="append",
        default=[],
        help="let in this forgotten id, whose person has come back; repeat for more",
    )
    parser.add_argument(
        "--again", action="store_true", help="add the rows even if the store holds them already"
    )
    options.add_sign(parser)
    options.add_seed(parser)
    options.add_backend(parser)
    options.add_device(parser)


def run(args: argparse.Namespace) -> None:
    with (
        placement.on_device(args),
        editing.certifying(args, "the rows were added", "do not add them again") as model,
    ):
        source = _open(args, model)
        x, y, given = source.whole(model.classes_)
        known = {*model.ids_, *forgotten(model.ledger_)}
        ids = None if given is None else _as_stored(args, each_id(given), known)
        labels = class_indices(y, model.classes_)
        rows, numbered = state_of(model).rows, state_of(model).numbered
        if not args.again and (count := copies(rows, x, labels, None if numbered else ids)):
            raise ValueError(
                f"{args.store} already holds {count} of the {len(x)} rows of {args.data}, so "
                "nothing was changed; leave them out, with any that were erased, or if they really "
                "came twice, pass --again"
            )
        model.add(x, y, ids, returning=as_stored(args.returning, known))
        if source.index_ignored:
            note_ignored_index(model)
    if given is None:
        output.note(f"the new rows have the ids {model.ids_[-len(x)]} to {model.ids_[-1]}")


def _open(args: argparse.Namespace, model: RemovableClassifier) -> Source:
    columns = file_columns(model)
    group = columns.get("id") if args.id is None else args.id
    if group is None and not state_of(model).numbered:
        raise ValueError(f"{args.store} was made in Python, so name the column of ids with --id")
    if args.embedder and args.embedder != columns.get("embedder", args.embedder):
        warnings.warn(
            f"the store's rows were embedded by {columns['embedder']}, so {args.embedder} must be "
            "a copy of that model",
            stacklevel=1,
        )
    label = args.label or UNNAMED
    return sources.open_data_for(model, args, label, group, private=True, for_store=True)


def _as_stored(args: argparse.Namespace, ids: list[Id], known: set[Id]) -> list[Id]:
    """One day's file may hold as numbers the ids that another held as text."""
    stored = as_stored(list(map(str, ids)), known)
    kind = type(next(iter(known)))
    if odd := [name for name in stored if not isinstance(name, kind)]:
        raise ValueError(f"{args.data} has the id {odd[0]!r}, but the store's ids are integers")
    return stored
