"""A softmax classifier that learns from an endless stream of noisy examples, for the audit."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from refimpl.dispatch import Array

# Returns a fresh batch: vectors, and for each one a distribution over the classes.
Sampler = Callable[[], tuple[Tensor, Tensor]]

BATCH = 512
_START_BATCHES = 64
_RATE = 0.02


def fit_probe(draw: Sampler, steps: int, l2_reg: float = 0.0) -> Callable[[Tensor], Tensor]:
    """Return a function to logits. Linear discriminant analysis starts it, and Adam trains it."""
    centre, whitening, weight, bias = _discriminant(draw)
    optimiser = torch.optim.Adam([weight.requires_grad_(), bias.requires_grad_()], fused=True)
    with torch.enable_grad():
        for step in range(steps):
            optimiser.param_groups[0]["lr"] = _RATE * (1 - step / steps)
            with torch.no_grad():
                x, targets = draw()
            logits = nn.functional.linear((x - centre) @ whitening, weight, bias)
            optimiser.zero_grad()
            penalty = l2_reg / 2 * weight.square().sum(0) @ whitening.square().sum(0)
            (nn.functional.cross_entropy(logits, targets) + penalty).backward()
            optimiser.step()
    return lambda x: nn.functional.linear((x - centre) @ whitening, weight.detach(), bias.detach())


def with_noise(x: Tensor, sigma: float, rng: np.random.Generator) -> Tensor:
    """Noise for examples to learn from, which protects nothing and so can be quick."""
    return x + sigma * x.new_tensor(rng.standard_normal(x.shape, dtype=np.float32))


def one_hot(indices: Array, classes: int, like: Tensor) -> Tensor:
    columns = torch.as_tensor(indices, device=like.device)[:, None]
    return like.new_zeros(len(indices), classes).scatter_(1, columns, 1.0)


@torch.no_grad()
def _discriminant(draw: Sampler) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """This uses the total covariance, which understates confidence but is always defined."""
    centre = draw()[0].mean(0)
    gram, sums, counts = (centre.new_zeros(()) for _ in range(3))
    for _ in range(_START_BATCHES):
        x, targets = draw()
        x = x - centre
        gram, sums, counts = gram + x.T @ x, sums + targets.T @ x, counts + targets.sum(0)
    variances, axes = torch.linalg.eigh(gram.double() / counts.sum())
    # The whitening is partial, or directions of little variance would be overfitted.
    whitening = (axes / (variances + variances.mean() + 1e-30).sqrt()).float()
    means = sums @ whitening / (counts[:, None] + 1)  # a rare class's mean is mostly noise
    return centre, whitening, means, (counts + 0.5).log() - means.square().sum(1) / 2
