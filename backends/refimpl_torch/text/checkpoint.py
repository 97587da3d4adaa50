"""A checkpoint: an encoder's file, with Adam's state and the run's progress beside the weights."""

from typing import Any

import torch

from refimpl import checks
from refimpl.container import Contents, reading
from refimpl.dispatch import to_host
from refimpl.encoder.record import KIND, OPTIMISER_PREFIX, SavedEncoder
from refimpl_torch.text.training import Trainer

_MOMENTS = ("exp_avg", "exp_avg_sq")


def of_trainer(trainer: Trainer) -> Contents:
    contents = trainer.encoder._contents()
    contents.sections["progress"] = {"done": trainer.done, **_run(trainer)}
    for name, weight in trainer.encoder.named_parameters():
        for moment in _MOMENTS:
            values = to_host(trainer.optimiser.state[weight][moment])
            contents.tensors[_tensor_name(moment, name)] = values
    return contents


def seed_of(contents: Contents) -> int:
    with reading(contents, KIND):
        return checks.integer("seed", contents.sections["progress"]["seed"], minimum=0)


def restore(trainer: Trainer, contents: Contents) -> None:
    saved = SavedEncoder.of(contents)
    _require_same_run(trainer, contents)

    def moments(name: str) -> dict[str, torch.Tensor]:
        return {m: torch.tensor(contents.tensors[_tensor_name(m, name)]) for m in _MOMENTS}

    with reading(contents, KIND):
        done = checks.integer("done", contents.sections["progress"]["done"], minimum=1)
        state = {
            number: {"step": torch.tensor(float(done)), **moments(name)}
            for number, (name, _) in enumerate(trainer.encoder.named_parameters())
        }
    trainer.encoder.load_state_dict({name: torch.tensor(w) for name, w in saved.weights.items()})
    trainer.optimiser.load_state_dict({**trainer.optimiser.state_dict(), "state": state})
    trainer.done = done


def _require_same_run(trainer: Trainer, contents: Contents) -> None:
    with reading(contents, KIND):
        report, config, progress = (contents.sections[s] for s in ("report", "config", "progress"))
        theirs = {**report, **config, **progress}
    ours = {**vars(trainer.encoder._trained_for), **trainer.encoder.get_config(), **_run(trainer)}
    del ours["model"]  # it may have moved; its table's hash stands for it
    for key, value in ours.items():
        if theirs.get(key) != value:
            raise ValueError(
                f"{contents.origin} is from another run: its {key} is {theirs.get(key)}, not "
                f"{value}; repeat that run's command, or delete the checkpoint"
            )


def _tensor_name(moment: str, weight: str) -> str:
    return f"{OPTIMISER_PREFIX}{moment}/{weight}"


def _run(trainer: Trainer) -> dict[str, Any]:
    settings = trainer.settings
    return {"steps": settings.steps, "seed": settings.seed, "text_sha256": trainer.text_sha256}
