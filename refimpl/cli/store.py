"""The commands of a store: `add`, `forget`, `lookup` and `export`."""

import argparse
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

import refimpl
from refimpl import Certificate, RemovableClassifier, container, disk
from refimpl.cli import options, output, sources
from refimpl.cli.options import command, flag, path, repeated, switch
from refimpl.dispatch.devices import on_device
from refimpl.inputs.ids import Id, as_stored
from refimpl.io.class_lists import UnknownLabel, new_classes
from refimpl.io.id_list import read_ids
from refimpl.io.selection import fold
from refimpl.io.source import Source
from refimpl.linear.head import file_columns, head_of
from refimpl.removal.certificate import PrivateModel, fields_of
from refimpl.removal.ledger import certificates_of, forgotten

_STORE = path("store", "STORE", "a folder from `refimpl train --removable`")
_EXACT = switch("--exact", "ids that look alike, such as Ann and ann, are different people")
_ROW_NUMBERS = switch("--row-numbers", "the ids count rows from 0, whatever index those came with")
_REQUEST = _EXACT, options.SIGN, options.SEED, options.BACKEND
_FOR_MACHINES = ("id_salts", "hidden_ids", "history_sha256")


@command(
    _STORE,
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
    warnings.filterwarnings("ignore", "X does not have valid feature names")  # the reader's job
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
    _STORE,
    flag("names", "ID", "an id to forget", nargs="*"),
    flag("--group", "ID", "forget these whole people or, with no ID, those of --ids", nargs="*"),
    path("--ids", "FILE", "a file with one id a line, or a table"),
    flag("--id", "COL", "that table's column; default: the store's"),
    switch("--skip-unknown", "go on past ids that the store does not hold, and list them"),
    _ROW_NUMBERS,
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
        held, erased = (
            set((unit == "group" and model.groups_) or model.ids_),
            forgotten(ledger, unit),
        )
        names = _named_ids(args, model, {*held, *erased})
        if held.isdisjoint(names):  # whoever repeats a request may never have seen its certificate
            for earlier in certificates_of(names, ledger, unit):
                _show_certificate(args, earlier)
        request = options.given(args, ("exact", "skip_unknown", "row_numbers"))
        model.forget(**request | {"ids" if args.group is None else "groups": names})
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


@command(
    _STORE,
    flag("name", "ID", "an id that is kept or forgotten", nargs="?"),
    flag("--group", "ID", "in its place, a whole person"),
    path("-o --output", "FILE", "write the certificate of its erasure, with every other id hidden"),
    _ROW_NUMBERS,
)
def lookup(args: argparse.Namespace) -> None:
    if (args.name is None) == (args.group is None):
        raise argparse.ArgumentError(None, "name one id or, after --group, one person")
    model = RemovableClassifier.load(args.store)
    found = model.lookup(args.name, group=args.group, row_numbers=args.row_numbers)
    for other in found.look_alikes:
        output.note(f"{other!a} looks alike, but is another id; look it up too")
    if args.output:
        if found.certificate is None:
            raise ValueError(f"the id {found.id!r} is kept, so it has no certificate of erasure")
        container.require_writable(args.output, args.store)
        container.write_atomically(args.output, f"{found.certificate.to_json()}\n".encode())

    left_out = "certificate", "look_alikes", *(() if found.unit else ("unit", "group"))
    facts = {name: fact for name, fact in vars(found).items() if name not in left_out}
    if args.json:
        output.show(args, facts | {"private_models": [*map(vars, found.private_models)]})
        return
    span = "made since it came" if found.rows else f"from before certificate {found.forgotten_by}"
    note = f"private epsilon leaves out the store's own model: an export {span} is not private"
    output.show(args, facts | {"private_models": len(found.private_models), "note": note})
    header = "certificate", "time", "weights sha256", "epsilon", "built on", "does not cover"
    output.table(header, map(_private_model_row, found.private_models))


def _private_model_row(model: PrivateModel) -> tuple[object, ...]:
    gaps = ["whoever knows its seed"] * model.seeded + ["its classes"] * (not model.classes_public)
    return model.number, model.time, model.weights_sha256[:12], model.epsilon, model.start, gaps


@command(
    path("store", "MODEL", "a store; with --onnx, also its export or a private model"),
    path("-o --output", "FILE", "the file to write", required=True),
    switch("--onnx", "write ONNX, as is also done if FILE ends in .onnx"),
)
def export(args: argparse.Namespace) -> None:
    as_onnx = args.onnx or args.output.suffix.lower() == ".onnx"
    # Under the lock, an erasure that is under way comes first.
    with disk.locked(container.model_file(args.store), only_reads=True):
        model = sources.open_model(args.store)
        container.require_writable(args.output, args.store, onnx=as_onnx)
        if as_onnx:
            refimpl.export_onnx(model, args.output)
        elif isinstance(model, RemovableClassifier):
            model.export(args.output)
        else:
            raise ValueError(f"{args.store} has no rows to leave out; convert it with --onnx")
    output.show(args, {"model": str(args.output), **output.guarantee(model)})
