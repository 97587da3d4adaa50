"""Make a key that signs certificates, and the public key that checks them."""

import argparse
import os
from pathlib import Path

from refimpl.cli import output
from refimpl.io import store
from refimpl.removal import signatures


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="KEY",
        required=True,
        help="the secret key's file; the public key goes to KEY.pub",
    )


def run(args: argparse.Namespace) -> None:
    public = Path(f"{args.output}.pub")
    for path in (args.output, public):
        if os.path.lexists(path):
            raise ValueError(f"cannot write {path}: it exists, and a key never replaces a file")
        output.check_writable(path)
    if store.is_store(args.output.resolve().parent):
        raise ValueError(f"cannot write {args.output}: keep the key apart from the store")
    key = signatures.generate(args.output, public)
    files = {"key": str(args.output), "public_key_file": str(public)}
    output.show(args, {**files, "public_key": signatures.key_name(key)})
