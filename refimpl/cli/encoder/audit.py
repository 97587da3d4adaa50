"""Measure an encoder's utility against the tokens that a host can recover, over the noise scale."""

import argparse
import json
from dataclasses import asdict
from functools import partial
from pathlib import Path

from refimpl import checks
from refimpl.cli import output
from refimpl.cli.encoder import common, plot
from refimpl.encoder.report import BEAM_WIDTH, POOLED_SIGMAS
from refimpl.io.corpus import read_corpus


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "encoders",
        type=Path,
        nargs="*",
        metavar="ENCODER",
        help="each sigma uses the one trained nearest to it; with none, name --model and --sigma",
    )
    add_file = partial(add, type=Path, metavar="FILE")
    add_file("--text", required=True, help="the texts to attack")
    public = "other texts, such as the encoder's training text, for the attackers and the head"
    add_file("--public", required=True, help=public)
    add("--label", metavar="COL", help="a column of both files; utility is then a head's accuracy")
    add("--sigma", type=float, nargs="+", metavar="S", help="default: at or around the encoders'")
    add(
        "--pooled-sigma",
        type=float,
        nargs="*",
        default=POOLED_SIGMAS,
        metavar="S",
        help="noise on a sentence encoder's pooled embedding; give no value to skip it",
    )
    add(
        "--codebook-epsilon",
        type=float,
        nargs="*",
        metavar="E",
        help="codebooks to compare with; default: 4 8 12, or none if pooled noise is skipped",
    )
    add("--language-model", metavar="NAME", help="a causal model, for a stronger and slow attacker")
    add("--beam-width", type=int, default=BEAM_WIDTH, metavar="N", help="default: %(default)s")
    add_file("--plot", help="write a .png, .svg or .pdf")
    add("--model", metavar="NAME", help="default: the one that the encoder names")
    add(
        "--limit", type=int, default=1000, metavar="N", help="texts to attack; default: %(default)s"
    )
    add("--steps", type=int, default=600, metavar="N", help="of an attacker; default: %(default)s")
    add("--delta", type=float, default=1e-5, help="default: %(default)s")
    common.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    _check_arguments(args)
    public_texts, public_labels = read_corpus(args.public, args.column, args.label)
    texts, labels = read_corpus(args.text, args.column, args.label)
    common.prepare_text_models()
    from refimpl_torch import audit_encoder

    options = common.keywords(args, "limit", "delta", "language_model", "beam_width")
    options.update(labels=labels, public_labels=public_labels)
    options.update(sigmas=args.sigma, pooled_sigmas=args.pooled_sigma)
    options.update(codebook_epsilons=args.codebook_epsilon)
    report = audit_encoder(args.encoders, texts, public_texts, **options)
    per_token = [{"strongest": result.strongest, **asdict(result)} for result in report.per_token]
    derived = {"per_token": per_token, "side_by_side": list(map(asdict, report.side_by_side))}
    print(json.dumps(asdict(report) | derived) if args.json else report)
    if args.plot:
        plot.write(args.plot, report)


def _check_arguments(args: argparse.Namespace) -> None:
    if not args.encoders and not (args.model and args.sigma):
        raise argparse.ArgumentError(None, "name an encoder, or both --model and --sigma")
    for sigma in (*(args.sigma or ()), *args.pooled_sigma):
        checks.positive("a sigma", sigma)
    for epsilon in args.codebook_epsilon or ():
        checks.positive("--codebook-epsilon", epsilon)
    checks.integer("--beam-width", args.beam_width, minimum=1)
    checks.probability("--delta", args.delta)
    checks.integer("--limit", args.limit, minimum=1)
    checks.integer("--steps", args.steps, minimum=1)
    checks.integer("--seed", args.seed or 0, minimum=0)
    if args.plot:
        if args.plot.suffix.lower() not in plot.SUFFIXES:
            raise ValueError(f"--plot must end in one of {', '.join(plot.SUFFIXES)}")
        output.check_writable(args.plot, args.text, args.public, *args.encoders)
        common.require("matplotlib", "plot")
