"""The commands that change a store: `add` and `forget`."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from refimpl import Certificate, RemovableClassifier
from refimpl.cli import options, output, sources
from refimpl.cli.lookup import ROW_NUMBERS, STORE
from refimpl.cli.options import command, flag, path, repeated, switch
from refimpl.dispatch.devices import on_device
from refimpl.inputs.ids import Id, as_stored
from refimpl.io.class_lists import UnknownLabel, new_classes
from refimpl.io.id_list import read_ids
from refimpl.io.selection import fold
from refimpl.io.source import Source
from refimpl.linear.estimator import file_columns, head_of
from refimpl.removal.certificate import fields_of
from refimpl.removal.ledger import certificates_of, forgotten

_EXACT = switch("--exact", "ids that look alike, such as Ann and ann, are different people")
_REQUEST = _EXACT, options.SIGN, options.SEED, options.BACKEND
_FOR_MACHINES = ("id_salts", "hidden_ids", "history_sha256")


@command(
    STORE,
    sources.add_data,
    sources.add_label,
    flag("--id", "COL", "the column of ids; default: the store's"),
    flag("--group", "COL", "the column that says whose each row is; default: the store's"),
    repeated("--returning", "ID", "let in this forgotten id or group, whose person has come back"),
    switch("--again", "add the rows even if the store holds them already"),
    repeated("--new-class", "NAME", "let in this label, if the store was given no --classes"),
    *_REQUEST,
    options.DEVICE,
)
def add(args: argparse.Namespace) -> None:
    with on_device(args.backend, args.device), _certifying(args) as model:
        new = new_classes(args.new_class, model.classes_)
        classes = np.union1d(model.classes_, new) if new else model.classes_
        try:
            x, y, ids, groups = _new_rows(args, model).whole(classes)
        except UnknownLabel as error:
            if model.classes is None:
                error.add_note("if it is a new class, name it with --new-class")
            raise
        embedder = sources.embedder_for(head_of(model), args)
        if model.embedder_ is not None:
            model.embedder_ = embedder
        elif embedder is not None and isinstance(x, list):  # the certificates name no embedder
            x = embedder(x)
        model.add(
            x,
            y,
            ids,
            groups=groups,
            new_classes=new,
            **options.given(args, ("returning", "exact", "again")),
        )
        if (
            groups is not None
            and "label" in (columns := file_columns(model))
            and "group" not in columns
        ):
            columns |= {"id": args.id or columns.get("id"), "group": args.group}
    if ids is None:
        output.note(f"the new rows have the ids {model.ids_[-len(y)]} to {model.ids_[-1]}")


def _new_rows(args: argparse.Namespace, model: RemovableClassifier) -> Source:
    group = file_columns(model).get("id") if args.id is None else args.id
    head = head_of(model)
    is_numbered = group is None and "images" not in head.columns
    if (first := model.next_row_number_ if is_numbered else 0) is None:
        raise ValueError(f"{args.store} was made in Python, so name the column of ids with --id")
    owner, usual = args.group or head.columns.get("group"), head.columns.get("id")
    if model.groups_ and owner is None:
        raise ValueError(f"{args.store} has groups, so name their column with --group")
    if owner and usual and not model.groups_ and fold(owner) != fold(usual):
        raise ValueError(
            f"{args.store} has no groups yet, so the ids in its column {usual!r} would become "
            "them; name that column with --group, or make a new store with --id and --group"
        )
    return sources.open_data_for(
        head, args, group, owner=owner, private=True, for_store=True, first_number=first
    )


@command(
    STORE,
    flag("names", "ID", "an id to forget", nargs="*"),
    flag("--group", "ID", "forget these whole people or, with no ID, those of --ids", nargs="*"),
    path("--ids", "FILE", "a file with one id a line, or a table"),
    flag("--id", "COL", "that table's column; default: the store's"),
    switch("--skip-unknown", "go on past ids that the store does not hold, and list them"),
    ROW_NUMBERS,
    sources.add_dialect,
    *_REQUEST,
)
def forget(args: argparse.Namespace) -> None:
    if args.ids is None:
        options.refuse(args, ("id",), "names a column of the file that --ids gives")
    if args.names and args.group:
        raise argparse.ArgumentError(None, "a request names either ids or, after --group, people")
    with _certifying(args) as model:
        ledger, unit = model.ledger_, "row" if args.group is None else "group"
        held = set((unit == "group" and model.groups_) or model.ids_)
        erased = forgotten(ledger, unit)
        names = _named_ids(args, model, {*held, *erased})
        if held.isdisjoint(names):  # whoever repeats a request may never have seen its certificate
            for earlier in certificates_of(names, ledger, unit):
                _show_certificate(args, earlier)
        request: dict[str, Any] = {"ids" if args.group is None else "groups": names}
        model.forget(**request, **options.given(args, ("exact", "skip_unknown", "row_numbers")))
        if not names and model.ledger_ == ledger:  # such a request only takes out an empty class
            raise argparse.ArgumentError(None, "name the ids to forget, or a file with --ids")
        for name in names:
            if name in erased:
                output.note(f"skipped {name!r}: already forgotten, by certificate {erased[name]}")
            elif name not in held:
                output.note(f"skipped {name!r}: unknown")


def _named_ids(args: argparse.Namespace, model: RemovableClassifier, known: set[Id]) -> list[Id]:
    """The words and the list of --ids, as the store spells them."""
    names: list[Id] = [*args.names, *(args.group or ())]
    if args.ids is not None:
        usual = file_columns(model).get("id") or file_columns(model).get("images")
        if args.group is not None and model.groups_:
            usual = file_columns(model).get("group")
        if not (listed := read_ids(args.ids, known, usual, args.id, sources.dialect(args))):
            raise ValueError(f"{args.ids} holds no ids")
        names += listed
    return list(dict.fromkeys(as_stored(names, known, args.exact)))


@contextmanager
def _certifying(args: argparse.Namespace) -> Iterator[RemovableClassifier]:
    """Saves the block's request, and prints its certificate."""
    editing = RemovableClassifier.editing(args.store, backend=args.backend, signing_key=args.sign)
    with editing as model:
        model.random_state, last = args.seed, model.certificate_
        yield model
    if (issued := model.certificate_) != last:
        _show_certificate(args, issued, f"{args.store} holds the new certificate {issued.number}")


def _show_certificate(args: argparse.Namespace, certificate: Certificate, done: str = "") -> None:
    facts = fields_of(certificate)
    if not args.json:
        facts = {name: value for name, value in facts.items() if name not in _FOR_MACHINES}
        if certificate.class_weight:
            facts["class_weight"] = dict(certificate.class_weight)
        if models := certificate.private_models:
            facts["private_models"] = [f"certificate {m.number} ({m.time})" for m in models]
    output.show(args, facts, done)
