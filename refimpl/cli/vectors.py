"""Write test vectors for other languages, as JSON and safetensors."""

import argparse
from pathlib import Path

from refimpl.cli import output

_DTYPES = ("float64", "float32", "bfloat16")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", type=Path, metavar="DIR", required=True, help="made if it is missing")
    add("--dtype", nargs="+", choices=_DTYPES, default=_DTYPES, help="default: all three")


def run(args: argparse.Namespace) -> None:
    from refimpl.testing.vectors import write_vectors

    if args.output.exists() and not args.output.is_dir():
        raise ValueError(f"cannot write into {args.output}: it is not a folder")
    files = write_vectors(args.output, args.dtype)
    output.show(args, {"folder": str(args.output), "files": len(files)})
