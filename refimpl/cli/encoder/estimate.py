"""Estimate each class's or codeword's share among clients, from what they sent."""

import argparse
from pathlib import Path

from refimpl import CodebookNoise, TextCodebook, checks, load
from refimpl.cli import output
from refimpl.io.sent import NUMBER_COLUMN, as_line, read_received

_FIGURES = ("value", "standard_error", "low", "high", "population_low", "population_high")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("codebook", type=Path, metavar="CODEBOOK", help="the codebook that the clients used")
    received = "what they sent: texts, or an array of vectors; or a folder or a glob of such files"
    add("--received", type=Path, metavar="FILE", required=True, help=received)
    theirs = "the epsilon that the clients used; any other biases the estimates"
    add("--epsilon", type=float, metavar="E", required=True, help=theirs)
    add("--numbers", action="store_true", help="the file holds the codewords' numbers")
    column = f"the column to read; default: text, or {NUMBER_COLUMN} with --numbers"
    add("--column", metavar="COL", help=column)
    add("--confidence", type=float, default=0.95, metavar="P", help="default: %(default)s")


def run(args: argparse.Namespace) -> None:
    checks.positive("--epsilon", args.epsilon)
    checks.probability("--confidence", args.confidence)
    codebook = load(args.codebook)
    if not isinstance(codebook, CodebookNoise):
        raise ValueError(f"{args.codebook} holds a {type(codebook).__name__}, not a codebook")
    texts = codebook.texts_ if isinstance(codebook, TextCodebook) else None
    received = read_received(
        args.received, args.column, None if args.numbers else texts, args.epsilon
    )
    shares = codebook.estimate_shares(received, args.epsilon, confidence=args.confidence)
    codebook.epsilon = args.epsilon

    facts = {
        "received": shares.count,
        "epsilon": args.epsilon,
        "nearest": codebook.n_nearest,
        "confidence": args.confidence,
    }
    kind = "codeword" if codebook.classes_ is None else "class"
    rows = [
        {kind: name, **{figure: float(getattr(shares, figure)[i]) for figure in _FIGURES}}
        | ({"text": texts[name]} if texts and kind == "codeword" else {})
        for i, name in enumerate(shares.names.tolist())
    ]
    if args.json:
        output.show(args, {**facts, "shares": rows})
        return
    output.show(args, facts)
    output.say(f"\n{'share':>8}{'among these texts':>22}{'in the population':>22}  {kind}")
    for row in sorted(rows, key=lambda row: -row["value"]):
        own = f"{row['low']:.2%} to {row['high']:.2%}"
        population = f"{row['population_low']:.2%} to {row['population_high']:.2%}"
        name = as_line(str(row.get("text", row[kind])))
        output.say(f"{row['value']:8.2%} {own:>21} {population:>21}  {name}")
