"""The commands that build a codebook, send texts through it, and count what was sent."""

import argparse
from dataclasses import asdict
from pathlib import Path

from refimpl import TextCodebook, container, load, read_sent, write_sent
from refimpl.cli import output, sources
from refimpl.embedding import DEFAULT_EMBEDDER
from refimpl.io.text_files import (
    NUMBER_COLUMN,
    TEXT_COLUMN,
    as_line,
    files_read,
    read_corpus,
    read_texts,
    sent_bytes,
)

_FIGURES = ("value", "standard_error", "low", "high", "population_low", "population_high")


def add_build_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    public = "public text, one a line or in a table; it is sent word for word, so none is protected"
    add("--text", type=Path, metavar="FILE", required=True, help=public)
    expected = "the epsilon that clients are likely to choose, which sets the size"
    add("--epsilon", type=float, metavar="E", required=True, help=expected)
    add("-o", "--output", type=Path, metavar="CODEBOOK", required=True, help="the file to write")
    add("--label", metavar="COL", help="a column of classes, to pick one text for each")
    add("--size", type=int, metavar="M", help="the most texts to pick; by default it is searched")
    _add_reading(parser)


def build(args: argparse.Namespace) -> None:
    """Pick the public texts that clients will send in place of their own, and show them."""
    codebook = TextCodebook(
        args.epsilon, args.size, embedder=args.embedder, progress=output.wants_progress()
    )
    container.require_writable(args.output, *files_read(args.text))
    texts, labels = read_corpus(args.text, args.column, args.label, sources.dialect(args))
    codebook.fit(texts, labels).save(args.output)
    classes = None if codebook.classes_ is None else codebook.classes_.tolist()
    facts = {
        "codebook": str(args.output),
        "built_for_epsilon": args.epsilon,
        "size": len(codebook.texts_),
        "nearest": codebook.n_nearest,
        "near_probability": codebook.near_probability,
        "embedder": codebook.embedder_,
    }
    if args.json:
        output.show(args, {**facts, "texts": codebook.texts_, "classes": classes})
        return
    for number, text in enumerate(codebook.texts_):
        name = number if classes is None else as_line(str(classes[number]))
        output.say(f"{name}\t{as_line(text)}")
    output.say("\nThe texts above will be sent word for word. They must hold nothing private.\n")
    output.show(args, facts)


def add_send_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("codebook", type=Path, metavar="CODEBOOK", help="a file from `refimpl encoder codebook`")
    own = "your own privacy budget for each text; the codebook has no say in it"
    add("--epsilon", type=float, metavar="E", required=True, help=own)
    source = parser.add_mutually_exclusive_group(required=True).add_argument
    source("--text", type=Path, metavar="FILE", help="private texts, one a line or in a table")
    source("--message", metavar="TEXT", action="append", help="a private text; repeat for more")
    add("--vectors", action="store_true", help="give each public text's vector in its place")
    formats = "write a .txt, .csv, .tsv, .json, .jsonl or .parquet file; .npy with --vectors"
    add("-o", "--output", type=Path, metavar="FILE", help=formats)
    add("--seed", type=int, help="repeat a run; whoever knows the seed can undo the protection")
    _add_reading(parser)


def send(args: argparse.Namespace) -> None:
    """Replace each private text by a public one from a codebook, under a pure epsilon."""
    if args.output:
        if args.json and ".json" not in args.output.name.lower():
            raise ValueError(f"cannot write {args.output} as JSON; name a .json file")
        inputs = files_read(args.text) if args.text else []
        container.require_writable(args.output, args.codebook, *inputs)
    settings = {"seed": args.seed, "embedder": args.embedder, "progress": output.wants_progress()}
    codebook = TextCodebook.load(args.codebook, args.epsilon, **settings)
    texts = args.message or read_texts(args.text, args.column, sources.dialect(args))
    if args.output:
        write_sent(args.output, codebook, texts, vectors=args.vectors)
    else:
        content = sent_bytes("json" if args.json else "lines", codebook, texts, args.vectors)
        output.say(content.decode().removesuffix("\n"))
    cost = f"each text cost epsilon {args.epsilon:.12g}, as sending it again would"
    if (count := len(texts)) > 1:
        cost += f"; these {count:,} cost {count * args.epsilon:.12g} if one person wrote them"
    output.note(cost)
    if args.seed is not None:
        output.note("warning: whoever knows or guesses --seed can tell which outputs are truthful")


def add_estimate_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("codebook", type=Path, metavar="CODEBOOK", help="the codebook that the clients used")
    received = "what they sent: texts, or an array of vectors; or a folder or a glob of such files"
    add("--received", type=Path, metavar="FILE", required=True, help=received)
    theirs = "the epsilon that the clients used; any other biases the estimates"
    add("--epsilon", type=float, metavar="E", required=True, help=theirs)
    numbers = "read the codewords' numbers, and not their texts; a table of vectors needs this"
    add("--numbers", action="store_true", help=numbers)
    column = f"the column to read; default: text, or {NUMBER_COLUMN} with --numbers"
    add("--column", metavar="COL", help=column)
    add(
        "--confidence",
        type=float,
        default=0.95,
        metavar="P",
        help="of each interval; default: 0.95",
    )
    sources.add_dialect(parser)


def estimate(args: argparse.Namespace) -> None:
    """Estimate each class's or codeword's share among clients, from what they sent."""
    codebook = load(args.codebook)
    reading = {"numbers": args.numbers, "column": args.column, **asdict(sources.dialect(args))}
    received = read_sent(args.received, codebook, args.epsilon, **reading)
    shares = codebook.estimate_shares(received, args.epsilon, confidence=args.confidence)
    codebook.epsilon = args.epsilon

    facts = {
        "received": shares.count,
        "epsilon": args.epsilon,
        "nearest": codebook.n_nearest,
        "confidence": args.confidence,
    }
    kind = "codeword" if codebook.classes_ is None else "class"
    texts = codebook.texts_ if isinstance(codebook, TextCodebook) else None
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


def _add_reading(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--column", metavar="COL", help=f"the column of text in a table; default: {TEXT_COLUMN}")
    model = f"a sentence-transformers model or folder; default: {DEFAULT_EMBEDDER}"
    add("--embedder", metavar="NAME", help=model)
    sources.add_dialect(parser)
