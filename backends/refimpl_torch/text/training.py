"""Training an encoder on public text, against a frozen model. None of this is private.

A quarter of the steps denoise single tokens, which is cheap. The rest go through the model, and
bring its outputs back to those on clean text. Each step's randomness depends on the seed and its
number alone, so a resumed run repeats an unbroken one.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from refimpl import clip_rows
from refimpl.dispatch import Array
from refimpl.encoder.attacks import token_prior
from refimpl.encoder.record import TrainedFor
from refimpl_torch.encoder.privacy_encoder import PrivacyEncoder
from refimpl_torch.text.host import Host
from refimpl_torch.text.vocabulary import like_lengths
from refimpl_torch.text.warm_start import Scales, warm_start

_BATCH_TOKENS = 512
_DENOISING_RATE, _MODEL_RATE = 3e-4, 1.5e-4
_NORM_RATE_GAIN = 20  # LayerNorm's weights are that much larger than a matrix's entries
_WARM_UP_STEPS = 25
_DENOISING_WEIGHT = 0.1
_RARE_TOKEN_POWER = 0.6  # rare tokens carry the meaning, so they are drawn more often


@dataclass(frozen=True)
class Settings:
    sigma: float
    max_norm: float | None
    """By default, one that clips no token."""
    steps: int
    hidden_dim: int | None
    """By default, twice the embeddings' width."""
    n_layers: int
    seed: int


class Trainer:
    def __init__(self, host: Host, texts: Sequence[str], settings: Settings) -> None:
        self.host, self.settings, self.done = host, settings, 0
        vocabulary = host.vocabulary
        self.texts = [text for text in vocabulary.tokenise(texts, "split") if text.private.any()]
        if not self.texts:
            raise ValueError("the text holds no tokens to train on")
        self.text_sha256 = hashlib.sha256("\0".join(texts).encode()).hexdigest()
        max_norm = settings.max_norm or vocabulary.largest_norm
        self.clipped = clip_rows(vocabulary.table, max_norm)

        counts = vocabulary.counts(self.texts)
        prior = token_prior(counts)
        self.token_odds = _flattened(prior, seen=counts > 0)
        self.scales = Scales(self.clipped, prior, settings.sigma)
        self.encoder = self._new_encoder()
        warm_start(self.encoder, self.clipped, prior, self.scales, self._rng(0, 0))
        self.encoder._trained_for = TrainedFor(
            host.name, host.task, vocabulary.sha256, settings.sigma, max_norm
        )
        groups = [{"params": [weight]} for weight in self.encoder.parameters()]
        self.optimiser = torch.optim.Adam(groups, betas=(0.9, 0.98), fused=True)
        self._epoch, self._batches = 0, self._shuffled(0)

    def step(self) -> float:
        """Returns the loss."""
        rng, denoising = self._rng(1, self.done), self.settings.steps // 4
        if self.done < denoising:
            self._set_rate(_DENOISING_RATE, self.done, denoising)
            ids = rng.choice(len(self.token_odds), _BATCH_TOKENS, p=self.token_odds)
            loss = self._denoise(torch.tensor(ids), rng)[1]
        else:
            self._set_rate(_MODEL_RATE, self.done - denoising, self.settings.steps - denoising)
            loss = self._model_loss(self.done - denoising, rng)
        if not loss.isfinite():
            raise ValueError(f"the loss is not finite at step {self.done}; try a smaller sigma")
        self.optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.encoder.parameters(), 1.0)
        self.optimiser.step()
        self.done += 1
        return loss.item()

    def _new_encoder(self) -> PrivacyEncoder:
        dim, settings = self.clipped.shape[1], self.settings
        hidden_dim = settings.hidden_dim or 2 * dim
        if hidden_dim < 2 * dim:
            raise ValueError(
                f"training needs a hidden width of at least {2 * dim}, twice the embeddings', "
                f"not {hidden_dim}"
            )
        encoder = PrivacyEncoder(
            dim, hidden_dim, settings.n_layers, settings.seed, use_skip=False, identity_init=False
        )
        return encoder.to(self.clipped.device)

    def _denoise(self, ids: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """The encoder's output on these tokens with noise, and its relative squared error."""
        noise = rng.standard_normal((len(ids), self.encoder.dim), dtype=np.float32)
        noisy = self.clipped[ids] + self.settings.sigma * self.clipped.new_tensor(noise)
        output = self.encoder(noisy)
        error = (output - self.host.vocabulary.table[ids]).square().sum(1).mean()
        return output, error / self.scales.radius**2

    def _model_loss(self, number: int, rng: np.random.Generator) -> Tensor:
        epoch, place = divmod(number, len(self._batches))
        if epoch != self._epoch:
            self._epoch, self._batches = epoch, self._shuffled(epoch)
        vocabulary = self.host.vocabulary
        batch = vocabulary.pad([self.texts[i] for i in self._batches[place]])
        output, error = self._denoise(batch.ids[batch.private], rng)
        sent, clean = vocabulary.embed(batch, output), vocabulary.embed(batch)
        return self.host.distortion(sent, clean, batch.attention) + _DENOISING_WEIGHT * error

    def _shuffled(self, epoch: int) -> list[list[int]]:
        rng = self._rng(2, epoch)
        order = rng.permutation(len(self.texts)).tolist()
        batches = list(like_lengths(self.texts, order, _BATCH_TOKENS))
        return [batches[i] for i in rng.permutation(len(batches))]

    def _set_rate(self, peak: float, number: int, count: int) -> None:
        """Up at the start of a stage, then down to zero."""
        rate = peak * min((number + 1) / _WARM_UP_STEPS, 1 - number / count)
        gains = {
            "proj_up": self.scales.gain_in,
            "proj_down": self.scales.radius,
            "norm": _NORM_RATE_GAIN,
        }
        names = (name for name, _ in self.encoder.named_parameters())
        for name, group in zip(names, self.optimiser.param_groups, strict=True):
            gain = 1 if name == "proj_up.bias" else gains.get(name.split(".")[-2], 1)
            group["lr"] = rate * gain

    def _rng(self, stream: int, number: int) -> np.random.Generator:
        return np.random.default_rng([self.settings.seed, stream, number])


def _flattened(prior: Array, seen: Array) -> Array:
    """The prior with rare tokens raised. The unseen ones keep their share."""
    raised = np.where(seen, prior**_RARE_TOKEN_POWER, 0)
    return np.where(seen, raised * prior[seen].sum() / raised.sum(), prior)
