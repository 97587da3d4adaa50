"""The commands that run a Hugging Face model: training an encoder, and auditing the leak."""

import argparse
import json
from functools import partial
from pathlib import Path
from typing import Any

from refimpl import container, plots
from refimpl.cli import output, sources
from refimpl.embedding import loading
from refimpl.encoder.weights import TASKS
from refimpl.io.text_files import TEXT_COLUMN, files_read, read_corpus


def add_train_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", metavar="NAME", required=True, help="the host's model: a hub name or a folder")
    public = "public text, one a line or in a table; the encoder does not protect it"
    add("--text", type=Path, metavar="FILE", required=True, help=public)
    add("--sigma", type=float, metavar="S", required=True, help="the noise on each entry")
    add("-o", "--output", type=Path, metavar="ENCODER", required=True, help="the file to write")
    add("--max-norm", type=float, metavar="C", help="clip to this; default: the longest token's")
    add("--steps", type=int, metavar="N", help="training steps; default: 1200")
    add("--hidden-dim", type=int, metavar="N", help="a block's width; default: twice a token's")
    add("--layers", type=int, dest="n_layers", metavar="N", help="the network's blocks; default: 2")
    add("--resume", action="store_true", help="go on from ENCODER.checkpoint")
    add(
        "--checkpoint-every",
        type=float,
        metavar="SECONDS",
        help="the time between two; default: 30",
    )
    _add_shared(parser)


def train(args: argparse.Namespace) -> None:
    """Train an encoder on public text, against a frozen Hugging Face model."""
    for file in (args.output, Path(f"{args.output}.checkpoint")):
        container.require_writable(file, *files_read(args.text))
    texts, _ = read_corpus(args.text, args.column, dialect=sources.dialect(args))
    names = "sigma", "max_norm", "hidden_dim", "n_layers", "output", "resume", "checkpoint_every"
    encoder = _torch_backend().train_encoder(texts, **_keywords(args, *names))
    output.show(args, {"encoder": str(args.output), **output.local_guarantee(encoder.trained_for)})


def add_audit_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_file, add_levels = partial(add, type=Path, metavar="FILE"), partial(add, type=float)
    nearest = "each sigma uses the one trained nearest to it; with none, name --model and --sigma"
    add("encoders", type=Path, nargs="*", metavar="ENCODER", help=nearest)
    add_file("--text", required=True, help="the texts to attack")
    public = "other texts, such as the encoder's training text, for the attackers and the head"
    add_file("--public", required=True, help=public)
    add("--label", metavar="COL", help="a column of both files; utility is then a head's accuracy")
    on_tokens = "the noise on tokens; default: the encoders' own, or 0.6, 1 and 1.6 times one's"
    add_levels("--sigma", dest="sigmas", nargs="+", metavar="S", help=on_tokens)
    pooled = "noise on the pooled embedding; default: six from 0.01 to 0.5; no value skips it"
    add_levels("--pooled-sigma", dest="pooled_sigmas", nargs="*", metavar="S", help=pooled)
    books = "codebooks to compare with; default: 4 8 12, or none if pooled noise is skipped"
    add_levels("--codebook-epsilon", dest="codebook_epsilons", nargs="*", metavar="E", help=books)
    add("--language-model", metavar="NAME", help="a causal model, for a stronger and slow attacker")
    add("--beam-width", type=int, metavar="N", help="readings that its search keeps; default: 8")
    add_file("--plot", help="write a .png, .svg or .pdf; this needs the plot extra")
    add("--model", metavar="NAME", help="the host's model; default: the encoder's")
    add("--limit", type=int, metavar="N", help="texts to attack, spread evenly; default: 1000")
    add("--steps", type=int, metavar="N", help="an attacker's training steps; default: 600")
    add("--delta", type=float, help="for the epsilon of Gaussian noise; default: 1e-05")
    _add_shared(parser)


def audit(args: argparse.Namespace) -> None:
    """Measure utility against the tokens that a host can recover, over the noise scale."""
    if not args.encoders and not (args.model and args.sigmas):
        raise argparse.ArgumentError(None, "name an encoder, or both --model and --sigma")
    if args.plot:
        plots.require_savable(args.plot)
        container.require_writable(args.plot, args.text, args.public, *args.encoders)
    reading = args.column, args.label, sources.dialect(args)
    public_texts, public_labels = read_corpus(args.public, *reading)
    texts, labels = read_corpus(args.text, *reading)
    levels = "sigmas", "pooled_sigmas", "codebook_epsilons"
    keywords = _keywords(args, *levels, "limit", "delta", "language_model", "beam_width")
    keywords.update(labels=labels, public_labels=public_labels)
    report = _torch_backend().audit_encoder(args.encoders, texts, public_texts, **keywords)
    output.say(json.dumps(report.to_dict()) if args.json else str(report))
    if args.plot:
        report.plot(args.plot)


def _add_shared(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--column", metavar="COL", help=f"the column of text in a table; default: {TEXT_COLUMN}")
    kind = "a sentence encoder or a causal language model; by default as its config says"
    add("--task", choices=TASKS, help=kind)
    add("--device", help="a torch device; default: cpu")
    add("--seed", type=int, help="repeat a run")
    sources.add_dialect(parser)


def _keywords(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Of these flags and those that both commands take, those given, even with no value."""
    names += ("model", "task", "steps", "device", "seed")
    given = {name: vars(args)[name] for name in names if vars(args)[name] is not None}
    return given | {"progress": output.wants_progress()}


def _torch_backend() -> Any:
    with loading("a text model"):
        from transformers.utils import logging

        import refimpl_torch
    logging.disable_progress_bar()
    return refimpl_torch
