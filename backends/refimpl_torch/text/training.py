"""`train_encoder`: a run of training, with its checks, its checkpoints and its file.

A checkpoint is an encoder's file that also holds Adam's state and the run's progress.
"""

import hashlib
import secrets
import time
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch.optim import Adam
from tqdm import tqdm

from refimpl import checks, container, disk
from refimpl.container import Contents, reading
from refimpl.dispatch import to_host
from refimpl.embedding import checked_texts
from refimpl.encoder.weights import KIND, OPTIMISER_PREFIX, SavedEncoder
from refimpl_torch.nn import PrivacyEncoder, to_contents
from refimpl_torch.text.client import TRAINED_HERE
from refimpl_torch.text.frozen_model import PathLike, load_model
from refimpl_torch.text.trainer import PlainTrainer, Settings, Trainer

_MOMENTS = ("exp_avg", "exp_avg_sq")


@torch.inference_mode(False)  # gradients are needed, whatever the caller's mode
def train_encoder(
    texts: Iterable[str],
    *,
    model: PathLike,
    sigma: float,
    max_norm: float | None = None,
    steps: int = 1200,
    hidden_dim: int | None = None,
    n_layers: int = 2,
    task: str | None = None,
    output: PathLike | None = None,
    resume: bool = False,
    checkpoint_every: float = 30,
    device: str | torch.device = "cpu",
    seed: int | None = None,
    progress: bool = False,
) -> PrivacyEncoder:
    """Train an encoder that repairs a frozen model's outputs on noisy token embeddings.

    It learns a correction to the posterior mean, and is ready for `TextClient` and `audit_encoder`.

    Parameters
    ----------
    texts
        Public texts: the weights get no noise, so they do not protect them. A long one is split.
    model, task
        The host's model, as a Hugging Face name or a folder, and its kind: "sentence" for a
        sentence encoder or "causal" for a language model. By default its config gives the kind.
    sigma, max_norm
        The `NoiseLayer` to train for. The default `max_norm` clips no token's embedding.
    steps
        The number of Adam steps.
    hidden_dim, n_layers
        The network's size. By default `hidden_dim` is twice the embeddings' width.
    output
        A file to save the encoder in. Until then, a checkpoint is kept in `{output}.checkpoint`.
    resume, checkpoint_every
        Whether to go on from that checkpoint, and the seconds between two writes of it.
    device, seed, progress
        A torch device, an integer that repeats a run, and whether to show a progress bar.

    Examples
    --------
    >>> from refimpl_torch import train_encoder
    >>> model = "sentence-transformers/all-MiniLM-L6-v2"
    >>> encoder = train_encoder(["Where is my card?"], model=model, sigma=0.25)  # doctest: +SKIP
    """
    texts = checked_texts(texts)
    checkpoint_every = checks.non_negative("checkpoint_every", checkpoint_every)
    if resume and output is None:
        raise ValueError("resume needs output, since the checkpoint lies beside that file")
    file, saved = Path(f"{output}.checkpoint"), None
    if output is not None:  # training takes minutes, so check its files first
        container.require_writable(output)
        container.require_writable(file)
        saved = _read_checkpoint(file, resume)
    if seed is None and saved is not None:
        with reading(saved, KIND):
            seed = saved.sections["progress"]["seed"]
    settings = Settings(
        checks.positive("sigma", sigma),
        None if max_norm is None else checks.positive("max_norm", max_norm),
        checks.integer("steps", steps, minimum=1),
        None if hidden_dim is None else checks.integer("hidden_dim", hidden_dim, minimum=1),
        checks.integer("n_layers", n_layers, minimum=1),
        secrets.randbits(63) if seed is None else checks.integer("seed", seed, minimum=0),
    )
    plain = saved is not None and "vocab_size" not in SavedEncoder.of(saved).config
    trainer = (PlainTrainer if plain else Trainer)(load_model(model, task, device), texts, settings)
    encoder, optimiser = trainer.encoder, trainer.optimiser
    text_sha256 = hashlib.sha256("\0".join(texts).encode()).hexdigest()
    run = {"steps": settings.steps, "seed": settings.seed, "text_sha256": text_sha256}
    done = 0 if saved is None else _restore(saved, encoder, optimiser, run)
    if plain:
        warnings.warn(f"{file} has no posterior mean; a new run would be better", stacklevel=1)

    bar = tqdm(range(done, steps), "training", steps, initial=done, disable=not progress)
    last_saved = time.monotonic()
    for step in bar:
        bar.set_postfix(loss=f"{trainer.step(step):.3f}", refresh=False)
        if output and time.monotonic() - last_saved >= checkpoint_every:
            _write_checkpoint(file, encoder, optimiser, {"done": step + 1, **run})
            last_saved = time.monotonic()
    trainer.finish()
    encoder.eval().zero_grad()
    TRAINED_HERE.add(encoder)
    if output:
        encoder.save_pretrained(output)  # first, so that a failed write leaves the checkpoint
        for path in (file, *disk.leftovers(file)):
            path.unlink(missing_ok=True)
    return encoder


def _read_checkpoint(file: Path, resume: bool) -> Contents | None:
    if file.exists() and not resume:
        raise ValueError(f"{file} is an unfinished run; pass --resume (resume=True), or delete it")
    if resume and not file.exists():
        warnings.warn(f"there is no {file}, so training starts afresh", stacklevel=1)
    return container.read(file) if file.exists() else None


def _write_checkpoint(
    file: Path, encoder: PrivacyEncoder, optimiser: Adam, progress: dict[str, Any]
) -> None:
    contents = to_contents(encoder)
    contents.sections["progress"] = progress
    for name, weight in encoder.named_parameters():
        for moment in _MOMENTS:
            contents.tensors[_tensor_name(moment, name)] = to_host(optimiser.state[weight][moment])
    container.write(file, contents)


def _restore(
    contents: Contents, encoder: PrivacyEncoder, optimiser: Adam, run: dict[str, Any]
) -> int:
    """Load the weights and Adam's state of this `run`, and return the number of steps done."""
    saved = SavedEncoder.of(contents)
    with reading(contents, KIND):
        theirs = {**contents.sections["report"], **saved.config, **contents.sections["progress"]}
    for key, value in {**vars(encoder.trained_for), **encoder.get_config(), **run}.items():
        # The model may have moved, so the hash of its embeddings stands for its name.
        if key != "model" and theirs.get(key) != value:
            raise ValueError(
                f"{contents.origin} is from another run: its {key} is {theirs.get(key)}, not "
                f"{value}; repeat that run's command, or delete the checkpoint"
            )
    with reading(contents, KIND):
        done, state = checks.integer("done", theirs["done"], minimum=1), {}
        for number, (name, _) in enumerate(encoder.named_parameters()):
            moments = {m: torch.tensor(contents.tensors[_tensor_name(m, name)]) for m in _MOMENTS}
            state[number] = {"step": torch.tensor(float(done)), **moments}
    encoder.load_state_dict({name: torch.tensor(w) for name, w in saved.weights.items()})
    optimiser.load_state_dict({**optimiser.state_dict(), "state": state})
    return done


def _tensor_name(moment: str, weight: str) -> str:
    return f"{OPTIMISER_PREFIX}{moment}/{weight}"
