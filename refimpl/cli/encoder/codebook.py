"""Pick the public texts that clients will send in place of their own, and show them."""

import argparse
from pathlib import Path

from refimpl import TextCodebook, checks
from refimpl.cli import output
from refimpl.cli.encoder import common
from refimpl.io.corpus import read_corpus
from refimpl.io.sent import as_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    public = "public text, one a line or in a table; it is sent word for word, so none is protected"
    add("--text", type=Path, metavar="FILE", required=True, help=public)
    expected = "the epsilon that clients are likely to choose, which sets the size"
    add("--epsilon", type=float, metavar="E", required=True, help=expected)
    add("-o", "--output", type=Path, metavar="CODEBOOK", required=True, help="the file to write")
    add("--label", metavar="COL", help="a column of classes, to pick one text for each")
    add("--size", type=int, metavar="M", help="the most texts to pick; by default it is searched")
    common.add_column(parser)
    common.add_embedder(parser)


def run(args: argparse.Namespace) -> None:
    checks.positive("--epsilon", args.epsilon)
    if args.size is not None:
        checks.integer("--size", args.size, minimum=2)
    output.check_writable(args.output, *common.text_files(args.text))
    texts, labels = read_corpus(args.text, args.column, args.label)
    codebook = TextCodebook(
        args.epsilon, args.size, embedder=args.embedder, progress=output.wants_progress()
    )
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
        output.say(
            f"{number if classes is None else as_line(str(classes[number]))}\t{as_line(text)}"
        )
    output.say("\nThe texts above will be sent word for word. They must hold nothing private.\n")
    output.show(args, facts)
