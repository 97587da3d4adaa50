"""Take rows out of a store and its model, and print the certificate."""

import argparse
from contextlib import suppress
from pathlib import Path

from refimpl import Certificate, RemovableClassifier
from refimpl.cli import editing, options, output
from refimpl.io.lines import read_items
from refimpl.removal.ids import Id, as_stored
from refimpl.removal.ledger import certificates_of, forgotten
from refimpl.removal.retained import spelling


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_store(parser)
    parser.add_argument("names", nargs="*", metavar="ID", help="an id to forget")
    parser.add_argument("--ids", type=Path, metavar="FILE", help="a file with one id a line")
    parser.add_argument(
        "--skip-unknown",
        action="store_true",
        help="carry on past ids that the store does not hold, and list them on standard error",
    )
    options.add_sign(parser)
    options.add_seed(parser)
    options.add_backend(parser)


def run(args: argparse.Namespace) -> None:
    names = list(args.names)
    if args.ids is not None:
        if not (listed := read_items(args.ids)):
            raise ValueError(f"{args.ids} holds no ids")
        names += listed
    if not names:
        raise argparse.ArgumentError(None, "name the ids to forget, or a file of them with --ids")

    earlier: list[Certificate] = []
    advice = "run the same command again to print it"
    try:
        with editing.certifying(args, "the ids were forgotten", advice) as model:
            erased = forgotten(model.ledger_)
            asked = request = as_stored(names, {*model.ids_, *erased})
            if not args.skip_unknown:
                earlier = certificates_of(asked, model.ledger_)
            elif not (request := _held(asked, model)):
                earlier = certificates_of([name for name in asked if name in erased], model.ledger_)
            model.forget(request)
    except BaseException:
        with suppress(OSError, ValueError):  # the error says which certificate it is
            for certificate in earlier:
                editing.show(args, certificate)
        raise
    for certificate in earlier:
        editing.show(args, certificate)
    if not (request or earlier):
        output.note(f"{args.store} holds none of the ids; nothing was changed")


def _held(ids: list[Id], model: RemovableClassifier) -> list[Id]:
    """Says why each of the others is skipped."""
    held, erased = set(model.ids_), forgotten(model.ledger_)
    skipped = [name for name in dict.fromkeys(ids) if name not in held]
    spelled = {spelling(name): name for name in (held if skipped else ())}
    for name in skipped:
        why = f"already forgotten, by certificate {erased[name]}" if name in erased else "unknown"
        if (alike := spelled.get(spelling(name))) is not None:
            why += f", but {alike!a} is kept; if that is the same person, forget it too"
        output.note(f"skipped {name!r}: {why}")
    return [name for name in ids if name in held]
