"""The commands that only read a store, without scikit-learn: `lookup` and `export`."""

import argparse

import refimpl
from refimpl import container, disk
from refimpl.cli import output, sources
from refimpl.cli.options import command, flag, path, switch
from refimpl.io import saved
from refimpl.removal import store
from refimpl.removal.certificate import PrivateModel
from refimpl.removal.certified_model import CertifiedModel, fill_removable

STORE = path("store", "STORE", "a folder from `refimpl train --removable`")
ROW_NUMBERS = switch("--row-numbers", "the ids count rows from 0, whatever index those came with")


@command(
    STORE,
    flag("name", "ID", "an id that is kept or forgotten", nargs="?"),
    flag("--group", "ID", "in its place, a whole person"),
    path("-o --output", "FILE", "write the certificate of its erasure, with every other id hidden"),
    ROW_NUMBERS,
)
def lookup(args: argparse.Namespace) -> None:
    if (args.name is None) == (args.group is None):
        raise argparse.ArgumentError(None, "name one id or, after --group, one person")
    model = CertifiedModel.load(args.store)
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
        contents = sources.read_model(args.store)
        container.require_writable(args.output, args.store, onnx=as_onnx)
        if as_onnx:
            refimpl.export_onnx(model := saved.from_contents(contents, args.store), args.output)
        elif contents.kind == store.KIND:
            model = fill_removable(CertifiedModel(), contents, args.store)
            model.export(args.output)
        else:
            raise ValueError(f"{args.store} has no rows to leave out; convert it with --onnx")
    output.show(args, {"model": str(args.output), **output.guarantee(model)})
