"""Finishes a run whose checkpoint holds an encoder without a posterior. No new run starts so.

A quarter of the steps denoise single tokens, and the rest go through the model. The settings are
those that such a run began with, so that it ends as it would have without the break.
"""

import numpy as np
import torch
from torch import Tensor

from refimpl_torch.encoder.privacy_encoder import PrivacyEncoder
from refimpl_torch.text.trainer import Trainer

_DENOISING_RATE, _MODEL_RATE = 3e-4, 1.5e-4
_NORM_RATE_GAIN = 20  # LayerNorm's weights are that much larger than a matrix's entries
_STREAM_SCALE = 0.25  # the size of an entry after `proj_up`, at the run's start
_DENOISING_WEIGHT = 0.1
_RARE_TOKEN_POWER = 0.6  # rare tokens carry the meaning, so they are drawn more often


class PlainTrainer(Trainer):
    batch_tokens = 512

    def _prepare(self, hidden_dim: int) -> PrivacyEncoder:
        """The checkpoint will replace these weights."""
        prior, seen = self.prior, self.counts > 0
        raised = np.where(seen, prior**_RARE_TOKEN_POWER, 0)
        self.token_probabilities = np.where(seen, raised * prior[seen].sum() / raised.sum(), prior)
        self.gains = {
            "proj_up.weight": _STREAM_SCALE
            / (self.radius**2 / self.dim + self.settings.sigma**2) ** 0.5,
            "proj_down": self.radius,
            "norm": _NORM_RATE_GAIN,
        }
        encoder = PrivacyEncoder(
            self.dim, hidden_dim, self.settings.n_layers, use_skip=False, identity_init=False
        )
        return encoder.to(self.clipped)

    def _loss(self, number: int, rng: np.random.Generator) -> Tensor:
        denoising = self.settings.steps // 4
        if number < denoising:
            self._set_rate(_DENOISING_RATE, number, denoising, self.gains)
            ids = rng.choice(len(self.prior), self.batch_tokens, p=self.token_probabilities)
            return self._denoise(torch.tensor(ids), rng)[1]
        self._set_rate(_MODEL_RATE, number - denoising, self.settings.steps - denoising, self.gains)
        batch = self._batch(number - denoising)
        output, error = self._denoise(batch.ids[batch.private], rng)
        sent, clean = self.model.vocabulary.embed(batch, output), self.model.vocabulary.embed(batch)
        return self.model.loss(sent, clean, batch.attention) + _DENOISING_WEIGHT * error

    def _denoise(self, ids: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """The encoder's output on these tokens with noise, and its relative squared error."""
        output = self.encoder(self._noisy(ids, rng))
        error = (output - self.model.vocabulary.table[ids]).square().sum(1).mean()
        return output, error / self.radius**2
