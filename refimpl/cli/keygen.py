"""`keygen`, apart from the commands of a store, whose imports it does not need."""

import argparse

import refimpl
from refimpl.cli import output
from refimpl.cli.options import command, path


@command(path("-o --output", "KEY", "the secret key; the public one is KEY.pub", required=True))
def keygen(args: argparse.Namespace) -> None:
    files = {"key": str(args.output), "public_key_file": f"{args.output}.pub"}
    output.show(args, {**files, "public_key": refimpl.keygen(args.output)})
