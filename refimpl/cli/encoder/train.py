"""Train an encoder on public text, against a frozen Hugging Face model."""

import argparse
from pathlib import Path

from refimpl import checks
from refimpl.cli import output
from refimpl.cli.encoder import common
from refimpl.io.corpus import read_corpus


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", metavar="NAME", required=True, help="the host's model: a hub name or a folder")
    public = "public text, one a line or in a CSV file; the encoder does not protect it"
    add("--text", type=Path, metavar="FILE", required=True, help=public)
    add("--sigma", type=float, metavar="S", required=True, help="the noise on each entry")
    add("-o", "--output", type=Path, metavar="ENCODER", required=True, help="the file to write")
    add("--max-norm", type=float, metavar="C", help="default: the longest token embedding's norm")
    add("--steps", type=int, default=1200, metavar="N", help="default: %(default)s")
    add("--hidden-dim", type=int, metavar="N", help="default: twice the embeddings' width")
    add("--layers", type=int, default=2, metavar="N", help="default: %(default)s")
    add("--resume", action="store_true", help="go on from ENCODER.checkpoint")
    add(
        "--checkpoint-every", type=float, default=30, metavar="SECONDS", help="default: %(default)s"
    )
    common.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    _check_numbers(args)
    for file in (args.output, Path(f"{args.output}.checkpoint")):
        output.check_writable(file, args.text)
    texts, _ = read_corpus(args.text, args.column)
    common.prepare_text_models()
    from refimpl_torch import train_encoder

    names = ("sigma", "max_norm", "hidden_dim", "output", "resume", "checkpoint_every")
    encoder = train_encoder(texts, n_layers=args.layers, **common.keywords(args, *names))
    assert encoder.trained_for is not None
    output.show(args, {"encoder": str(args.output), **output.local_guarantee(encoder.trained_for)})


def _check_numbers(args: argparse.Namespace) -> None:
    """A mistyped number is refused under its flag's name, before torch takes seconds to load."""
    checks.positive("--sigma", args.sigma)
    checks.non_negative("--checkpoint-every", args.checkpoint_every)
    if args.max_norm is not None:
        checks.positive("--max-norm", args.max_norm)
    for name, minimum in (("steps", 1), ("layers", 1), ("hidden_dim", 1), ("seed", 0)):
        if (value := getattr(args, name)) is not None:
            checks.integer(f"--{name.replace('_', '-')}", value, minimum)
