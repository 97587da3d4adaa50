"""Replace each private text by a public one from a codebook, under a pure epsilon."""

import argparse
import io
from pathlib import Path

from refimpl import TextCodebook, checks
from refimpl.cli import output
from refimpl.cli.encoder import common
from refimpl.io import sent
from refimpl.io import writers as writers
from refimpl.io.text_codebook import require_default_embedder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("codebook", type=Path, metavar="CODEBOOK", help="a file from `refimpl encoder codebook`")
    own = "your own privacy budget for each text; the codebook has no say in it"
    add("--epsilon", type=float, metavar="E", required=True, help=own)
    source = parser.add_mutually_exclusive_group(required=True).add_argument
    source("--text", type=Path, metavar="FILE", help="private texts, one a line or in a table")
    source("--message", metavar="TEXT", action="append", help="a private text; repeat for more")
    add("--vectors", action="store_true", help="give each public text's vector in its place")
    formats = "write to this file, as its name says: .txt, .csv, .json, .jsonl, .parquet, .npy"
    add("-o", "--output", type=Path, metavar="FILE", help=formats)
    add("--seed", type=int, help="repeat a run; whoever knows the seed can undo the protection")
    common.add_column(parser)
    common.add_embedder(parser)


def run(args: argparse.Namespace) -> None:
    checks.positive("--epsilon", args.epsilon)
    kind = _format(args)
    if args.output:
        inputs = common.text_files(args.text) if args.text else []
        output.check_writable(args.output, args.codebook, *inputs)
    settings = {"seed": args.seed, "embedder": args.embedder, "progress": output.wants_progress()}
    codebook = TextCodebook.load(args.codebook, args.epsilon, **settings)
    if args.embedder is None:
        require_default_embedder(codebook.embedder_, "--embedder")
    texts = args.message or sent.read_texts(args.text, args.column)
    if not texts:
        raise ValueError(f"{args.text} holds no text")

    numbers = codebook.choose(texts)
    public = codebook.codewords_[numbers] if args.vectors else [codebook.texts_[n] for n in numbers]
    content = sent.encoded(kind, numbers, public, args.epsilon)
    if args.output:
        writers.save(io.BytesIO(content), args.output)
    else:
        output.say(content.decode().removesuffix("\n"))
    output.note(_cost(len(texts), args.epsilon))
    if args.seed is not None:
        output.note("warning: whoever knows or guesses --seed can tell which outputs are truthful")


def _cost(count: int, epsilon: float) -> str:
    again = "sending a text again costs it again"
    if count == 1:
        return f"this text cost epsilon {epsilon:.12g}; {again}"
    return (
        f"each text cost epsilon {epsilon:.12g}, so these {count:,} cost {count * epsilon:.12g} "
        f"if one person wrote them; {again}"
    )


def _format(args: argparse.Namespace) -> str:
    named = sent.format_named(args.output, args.vectors) if args.output else None
    if args.json and named not in (None, "json", "jsonl"):
        raise ValueError(f"cannot write {args.output} with --json; name a .json file")
    return named or ("json" if args.json else "lines")
