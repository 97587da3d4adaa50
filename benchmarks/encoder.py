"""The privacy encoder: inference beside eager torch, and the audit of what a host can read."""

import itertools
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

import refimpl
import refimpl_torch
from benchmarks.datasets import Setup
from benchmarks.measure import heading, milliseconds, race, ratio, row, seconds
from benchmarks.memory import extra_bytes, in_new_process
from refimpl.dispatch import BACKEND_NAMES, hand_over, load_backend

_SENTENCE, _CAUSAL = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
_DIM = 384
_SHAPES = ((768, 2), (768, 4), (384, 4))  # the first is what training makes
_ENTRANTS = ("eager torch", "module", *BACKEND_NAMES)


def speed(setup: Setup) -> None:
    columns = ["hidden", "blocks", "tokens", "eager torch, ms", *_ENTRANTS[1:]]
    heading("Encoding: times as fast as eager torch", columns)
    for shape, tokens in (
        *itertools.product(_SHAPES, [16384]),
        (_SHAPES[0], 2048),
        (_SHAPES[0], 32),
    ):
        times = race(_entrants(*shape, tokens), rounds=9 if tokens > 2048 else 41)
        eager = times.pop("eager torch")
        row([*shape, tokens, milliseconds(eager), *(ratio(eager, t) for t in times.values())])


def memory(setup: Setup) -> None:
    heading("Encoding: peak memory beyond the input and the output, MB", ["tokens", *_ENTRANTS])
    for tokens in (8192, 32768):
        row([tokens, *(f"{size / 1e6:.0f}" for size in in_new_process(_working_memory, tokens))])


def audit_sentence(setup: Setup) -> None:
    noise = "--sigma", 0.25, 0.4, "--pooled-sigma", 0.05, 0.1, 0.25
    flags = "--codebook-epsilon", 8, 12, "--label", "category"
    _audit(setup, setup.texts, *noise, *flags, "--plot", setup.plots / "leakage.png")


def audit_causal(setup: Setup) -> None:
    """The beam search is slow, so it gets few texts. The trained attacker is not of interest."""
    flags = ["--language-model", _CAUSAL, "--limit", 50, "--steps", 1, "--pooled-sigma"]
    for public in (setup.texts, setup.hwu64):
        _audit(setup, public, "--sigma", 0.4, *flags)


def _audit(setup: Setup, public: Path, *flags: object) -> None:
    files = "--text", setup.texts / "test.csv", "--public", public / "train.csv"
    words = "encoder", "audit", "--model", _SENTENCE, *files, "--seed", 0, *flags
    print(f"\nPublic text: {public.name}", flush=True)
    subprocess.check_call([sys.executable, "-m", "refimpl", *map(str, words)])


def _entrants(hidden: int, blocks: int, tokens: int) -> dict[str, Callable[[], object]]:
    module = refimpl_torch.PrivacyEncoder(_DIM, hidden, blocks)
    for weight in module.parameters():
        torch.nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)
    encoder = refimpl.PrivacyEncoder(_DIM, hidden, blocks)
    encoder.load_state_dict(module.state_dict())
    x = np.random.default_rng(0).standard_normal((tokens, _DIM), dtype=np.float32)
    z = torch.from_numpy(x)
    plain = torch.nn.Sequential(module.proj_up, module.blocks, module.proj_down)
    entrants = {
        "eager torch": torch.inference_mode()(lambda: z + plain(z)),
        "module": torch.inference_mode()(lambda: module(z)),
    }
    return entrants | {n: partial(encoder, hand_over(x, load_backend(n))) for n in BACKEND_NAMES}


def _working_memory(tokens: int) -> list[float]:
    entrants = _entrants(*_SHAPES[0], tokens).values()
    return [extra_bytes(partial(seconds, work)) - 4 * tokens * _DIM for work in entrants]
