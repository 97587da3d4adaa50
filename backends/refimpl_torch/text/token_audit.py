"""The audit of noise on each token, at one noise scale."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from refimpl import clip_rows
from refimpl.dispatch import Array, to_host
from refimpl.encoder.attacks import nearest_neighbour
from refimpl.encoder.context import Likelihoods, beam_search, forward_backward
from refimpl.encoder.ngrams import fit_ngrams
from refimpl.encoder.posterior import Mixture, log_weights, token_prior, weighted_mean
from refimpl.encoder.report import TOKENS, TokenResult
from refimpl_torch.encoder.noise_layer import NoiseLayer
from refimpl_torch.encoder.privacy_encoder import PrivacyEncoder
from refimpl_torch.text.auditor import Auditor
from refimpl_torch.text.frozen_model import FrozenModel, expect_noise
from refimpl_torch.text.language_model import NextToken
from refimpl_torch.text.probe import BATCH, fit_probe, one_hot, with_noise

_ENCODED_BATCHES = 128  # an encoder is slow, so an attacker's training goes round this many


class TokenAudit:
    """The client sends each token's embedding, with noise and through the encoder."""

    def __init__(
        self, auditor: Auditor, language_model: FrozenModel | None, beam_width: int, progress: bool
    ) -> None:
        self._auditor, self._beam_width, self._progress = auditor, beam_width, progress
        self._vocabulary, self._prior = auditor.model.vocabulary, token_prior(auditor.counts)
        self._ids = np.concatenate(auditor.test.private_ids())
        self._ngrams = fit_ngrams(auditor.public.private_ids(), len(self._prior))
        self._next_token = language_model and NextToken(
            language_model, self._vocabulary.tokenizer, self._prior
        )

    @torch.no_grad()
    def measure(self, sigma: float, encoder: PrivacyEncoder | None) -> TokenResult:
        auditor, table = self._auditor, self._vocabulary.table
        rng = auditor.rng(TOKENS, sigma)
        trained_for = None if encoder is None else encoder.trained_for
        max_norm = trained_for.max_norm if trained_for else self._vocabulary.largest_norm
        layer = NoiseLayer(sigma, max_norm, seed=int(rng.integers(2**63)))
        if encoder is not None:
            expect_noise(encoder, sigma)
        noisy, clipped = layer(table[self._ids]), clip_rows(table, max_norm)
        sent = noisy if encoder is None else encoder(noisy)

        best, means = _posterior(noisy, Mixture.of(table, self._prior, sigma, max_norm))
        no_encoder = to_host(nearest_neighbour(noisy, clipped))
        guesses = {
            "best_guess": best,
            "trained": self._trained_guesses(sent, clipped, sigma, encoder, rng),
            "nearest": to_host(nearest_neighbour(sent, table)) if encoder else no_encoder,
            "nearest_without_encoder": no_encoder,
            **self._guesses_in_context(Likelihoods(noisy, clipped, sigma)),
        }
        starts = np.cumsum(auditor.lengths)[:-1]

        def utility(vectors: Tensor) -> float:
            return auditor.utility(auditor.model.predict(auditor.test.texts, vectors))

        return TokenResult(
            sigma=sigma,
            token_epsilon=layer.epsilon(auditor.delta),
            text_epsilon=layer.epsilon(auditor.delta, auditor.text_length),
            **{name: float(np.mean(own == self._ids)) for name, own in guesses.items()},
            found=max(auditor.found(np.split(own, starts)) for own in guesses.values()),
            utility_noise=utility(noisy),
            utility_encoder=None if encoder is None else utility(sent),
            utility_denoised=utility(means),
            encoder_sigma=trained_for.sigma if trained_for else None,
        )

    def _guesses_in_context(self, likelihoods: Likelihoods) -> dict[str, Array]:
        lengths = self._auditor.lengths
        guesses = {"context": forward_backward(self._ngrams, likelihoods, lengths)}
        if self._next_token:
            bar = tqdm(lengths, "beam search", leave=False, disable=not self._progress)
            guesses["beam_search"] = beam_search(
                self._ngrams, self._next_token, likelihoods, bar, self._beam_width
            )
        return guesses

    def _trained_guesses(
        self,
        sent: Tensor,
        clipped: Tensor,
        sigma: float,
        encoder: nn.Module | None,
        rng: np.random.Generator,
    ) -> Array:
        """This attacker runs the encoder on noisy tokens of its own, and learns to undo it."""
        known = self._auditor.known
        prior = self._prior[known] / self._prior[known].sum()

        def examples() -> Iterator[tuple[Tensor, Array]]:
            while True:
                chosen = rng.choice(len(known), BATCH, p=prior)
                yield with_noise(clipped[known[chosen]], sigma, rng), chosen

        batches = examples()
        if encoder is not None:
            first = itertools.islice(batches, _ENCODED_BATCHES)
            batches = itertools.cycle((encoder(vectors), chosen) for vectors, chosen in first)

        def draw() -> tuple[Tensor, Tensor]:
            vectors, chosen = next(batches)
            return vectors, one_hot(chosen, len(known), like=vectors)

        probe = fit_probe(draw, self._auditor.steps)
        return known[to_host(torch.cat([probe(part).argmax(1) for part in sent.split(BATCH)]))]


def _posterior(noisy: Tensor, mixture: Mixture) -> tuple[Array, Tensor]:
    """Each vector's likeliest token, and its posterior mean."""
    guesses, means = [], []
    for logits in log_weights(noisy, mixture):
        guesses.append(logits.argmax(1))
        means.append(weighted_mean(logits, mixture.table))
    return to_host(torch.cat(guesses)), torch.cat(means)
