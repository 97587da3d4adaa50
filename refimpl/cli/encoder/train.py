"""Train an encoder on public text, against a frozen Hugging Face model."""

import argparse
import secrets
import time
import warnings
from pathlib import Path

from tqdm import tqdm

from refimpl import checks, container
from refimpl.cli import output
from refimpl.cli.encoder import common
from refimpl.io.corpus import read_corpus


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", metavar="NAME", required=True, help="the host's model: a hub name or a folder")
    add(
        "--text",
        type=Path,
        metavar="FILE",
        required=True,
        help="public text, one a line or in a CSV file; the encoder does not protect it",
    )
    add("--sigma", type=float, metavar="S", required=True, help="the noise on each entry")
    add("-o", "--output", type=Path, metavar="ENCODER", required=True, help="the file to write")
    add("--max-norm", type=float, metavar="C", help="default: the longest token embedding's norm")
    add("--steps", type=int, default=1200, metavar="N", help="default: %(default)s")
    add("--hidden-dim", type=int, metavar="N", help="at least twice the width, the default")
    add("--layers", type=int, default=2, metavar="N", help="default: %(default)s")
    add("--resume", action="store_true", help="go on from ENCODER.checkpoint")
    add(
        "--checkpoint-every",
        type=float,
        default=30,
        metavar="SECONDS",
        help="default: %(default)s",
    )
    common.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    _check_numbers(args)
    output.check_writable(args.output, args.text)
    checkpoint_file = args.output.with_name(f"{args.output.name}.checkpoint")
    output.check_writable(checkpoint_file, args.text)
    saved = _read_checkpoint(checkpoint_file, args.resume)
    texts, _ = read_corpus(args.text, args.column)

    common.prepare_text_models()
    from refimpl_torch.text import checkpoint, host, training

    if (seed := args.seed) is None:
        seed = secrets.randbits(63) if saved is None else checkpoint.seed_of(saved)
    settings = training.Settings(
        args.sigma, args.max_norm, args.steps, args.hidden_dim, args.layers, seed
    )
    trainer = training.Trainer(host.load_host(args.model, args.task, args.device), texts, settings)
    if saved is not None:
        checkpoint.restore(trainer, saved)

    last_saved, quiet = time.monotonic(), not output.wants_progress()
    steps = range(trainer.done, args.steps)
    for _ in (bar := tqdm(steps, "training", args.steps, initial=trainer.done, disable=quiet)):
        bar.set_postfix(loss=f"{trainer.step():.3f}", refresh=False)
        if time.monotonic() - last_saved >= args.checkpoint_every:
            container.write(checkpoint_file, checkpoint.of_trainer(trainer))
            last_saved = time.monotonic()
    trainer.encoder.save_pretrained(args.output)
    for file in (checkpoint_file, *container.leftovers(checkpoint_file)):
        file.unlink(missing_ok=True)

    trained_for = trainer.encoder._trained_for
    assert trained_for is not None
    output.show(args, {"encoder": str(args.output), **output.local_guarantee(trained_for)})


def _check_numbers(args: argparse.Namespace) -> None:
    checks.positive("--sigma", args.sigma)
    checks.non_negative("--checkpoint-every", args.checkpoint_every)
    if args.max_norm is not None:
        checks.positive("--max-norm", args.max_norm)
    for name, minimum in (("steps", 1), ("layers", 1), ("hidden_dim", 1), ("seed", 0)):
        if (value := getattr(args, name)) is not None:
            checks.integer(f"--{name.replace('_', '-')}", value, minimum)


def _read_checkpoint(file: Path, resume: bool) -> container.Contents | None:
    if not file.exists():
        if resume:
            warnings.warn(f"there is no {file}, so training starts afresh", stacklevel=1)
        return None
    if not resume:
        raise ValueError(f"{file} holds an unfinished run; pass --resume, or delete it")
    return container.read(file)
