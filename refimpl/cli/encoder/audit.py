"""Measure an encoder's utility against the tokens that a host can recover, over the noise scale."""

import argparse
import math
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from refimpl import checks
from refimpl.cli import output
from refimpl.cli.encoder import common, plot, report
from refimpl.dispatch import Array
from refimpl.io.corpus import read_corpus

_AROUND = (0.6, 1.0, 1.6)
_POOLED_SIGMAS = (0.01, 0.05, 0.1, 0.15, 0.25, 0.5)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "encoders",
        type=Path,
        nargs="*",
        metavar="ENCODER",
        help="each sigma uses the one trained nearest to it; with none, name --model and --sigma",
    )
    add("--text", type=Path, metavar="FILE", required=True, help="the texts to attack")
    add(
        "--public",
        type=Path,
        metavar="FILE",
        required=True,
        help="other texts, such as the encoder's training text, for the attackers and the head",
    )
    add("--label", metavar="COL", help="a column of both files; utility is then a head's accuracy")
    add("--sigma", type=float, nargs="+", metavar="S", help="default: at or around the encoders'")
    add(
        "--pooled-sigma",
        type=float,
        nargs="*",
        default=_POOLED_SIGMAS,
        metavar="S",
        help="noise on a sentence encoder's pooled embedding; give no value to skip it",
    )
    add("--plot", type=Path, metavar="FILE", help="write a .png, .svg or .pdf")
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
    # Evenly, since a file is often sorted by its label.
    rows = np.linspace(0, len(texts) - 1, min(args.limit, len(texts))).round().astype(int)
    if labels is not None:
        public_labels, labels = _class_indices(public_labels, labels[rows], args)

    common.prepare_text_models()
    from refimpl_torch.text.audit import Audit, Corpus

    host, encoders = _load(args)
    public = Corpus(host.vocabulary.tokenise(public_texts, "cut"), public_labels)
    test = Corpus(host.vocabulary.tokenise([texts[row] for row in rows], "cut"), labels)
    audit = Audit(host, public, test, args.delta, args.steps, args.seed)

    sigmas = sorted(set(args.sigma or _default_sigmas(list(encoders))))
    pooled_sigmas = sorted(set(args.pooled_sigma)) if host.task == "sentence" else []
    quiet, per_token = not output.wants_progress(), []
    for sigma in tqdm(sigmas, "noise on tokens", leave=False, disable=quiet):
        nearest = min(encoders, key=lambda own: abs(math.log(own / sigma)), default=None)
        encoder = encoders.get(nearest)
        max_norm = encoder._trained_for.max_norm if encoder else host.vocabulary.largest_norm
        per_token.append((audit.per_token(sigma, max_norm, encoder), nearest))
    pooled = map(audit.pooled, tqdm(pooled_sigmas, "pooled noise", leave=False, disable=quiet))
    findings = report.Report(
        model=host.name,
        texts=len(rows),
        tokens=len(audit.ids),
        text_length=audit.text_length,
        delta=args.delta,
        utility=audit.utility_name,
        clean_utility=audit.utility(audit.clean),
        per_token=[finding for finding, _ in per_token],
        encoder_sigmas=[sigma for _, sigma in per_token],
        pooled=list(pooled),
    )
    print(findings.to_json() if args.json else findings.to_text())
    if args.plot:
        plot.write(args.plot, findings)


def _check_arguments(args: argparse.Namespace) -> None:
    if not args.encoders and not (args.model and args.sigma):
        raise argparse.ArgumentError(None, "name an encoder, or both --model and --sigma")
    for sigma in (*(args.sigma or ()), *args.pooled_sigma):
        checks.positive("a sigma", sigma)
    checks.probability("--delta", args.delta)
    checks.integer("--limit", args.limit, minimum=1)
    checks.integer("--steps", args.steps, minimum=1)
    checks.integer("--seed", args.seed or 0, minimum=0)
    if args.plot:
        if args.plot.suffix.lower() not in plot.SUFFIXES:
            raise ValueError(f"--plot must end in one of {', '.join(plot.SUFFIXES)}")
        output.check_writable(args.plot, args.text, args.public, *args.encoders)
        common.require("matplotlib", "plot")


def _load(args: argparse.Namespace) -> tuple[Any, dict[Any, Any]]:
    """The host's model, and each encoder by its sigma."""
    from refimpl_torch.backend import usable_device
    from refimpl_torch.text.client import load_trained
    from refimpl_torch.text.host import load_host

    loaded = [load_trained(path, usable_device(args.device)) for path in args.encoders]
    model, task = (loaded[0][1].model, loaded[0][1].task) if loaded else (None, None)
    host = load_host(args.model or str(model), args.task or task, args.device)
    if args.label and host.task != "sentence":
        raise ValueError("--label needs a sentence encoder, but this is a causal language model")
    encoders = {}
    for encoder, trained_for in loaded:
        host.check_match(trained_for)
        if trained_for.sigma in encoders:
            raise ValueError(f"two encoders have sigma {trained_for.sigma:g}; audit them apart")
        encoders[trained_for.sigma] = encoder
    return host, encoders


def _default_sigmas(trained: list[float]) -> list[float]:
    return trained if len(trained) > 1 else [trained[0] * factor for factor in _AROUND]


def _class_indices(public: Array, test: Array, args: argparse.Namespace) -> tuple[Array, Array]:
    classes, indices = np.unique(public, return_inverse=True)
    if len(unknown := np.setdiff1d(test, classes)):
        raise ValueError(f"{args.text} has the label {unknown[0].item()!r}, but {args.public} not")
    return indices, np.searchsorted(classes, test)
