"""Utility against what a host can read, for noise on each token or on the pooled embedding.

Attackers and heads learn from the public texts, and are scored on the others. Recovery is a lower
bound on the leak: no attacker here uses a token's neighbours. The figures are not private.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from refimpl import RemovableClassifier, clip_rows
from refimpl.dispatch import Array, to_host
from refimpl.encoder.attacks import nearest_neighbour, posterior, token_prior
from refimpl.encoder.findings import PooledFinding, TokenFinding
from refimpl_torch.encoder.noise_layer import NoiseLayer
from refimpl_torch.encoder.privacy_encoder import PrivacyEncoder
from refimpl_torch.text.host import Host
from refimpl_torch.text.probe import fit_probe
from refimpl_torch.text.vocabulary import Tokens, private_ids

_BATCH = 512
_KNOWN_TOKENS = 8192  # that a trained attacker can name
_HEAD_L2_REG = 1e-5


@dataclass(frozen=True)
class Corpus:
    texts: Sequence[Tokens]
    labels: Array | None
    """Indices of classes."""


class Audit:
    def __init__(
        self, host: Host, public: Corpus, test: Corpus, delta: float, steps: int, seed: int | None
    ) -> None:
        self.host, self.public, self.test, self.delta, self.steps = host, public, test, delta, steps
        self.table, self.rng = host.vocabulary.table, np.random.default_rng(seed)
        self.ids = private_ids(test.texts).to(self.table.device)
        counts = host.vocabulary.counts(public.texts)
        if not counts.any() or not len(self.ids):
            raise ValueError("the texts hold no tokens to audit")
        self.prior = token_prior(counts)
        self.known = np.argsort(-counts, kind="stable")[: min(_KNOWN_TOKENS, np.sum(counts > 0))]
        self.text_length = math.ceil(np.median([int(text.private.sum()) for text in test.texts]))
        self.clean = host.answers(test.texts)

    @property
    def utility_name(self) -> str:
        if self.host.task == "causal":
            return "next tokens kept"
        return "cosine to the clean embedding" if self.test.labels is None else "accuracy"

    def utility(self, answers: Tensor) -> float:
        if self.host.task == "causal":
            return _share(answers == self.clean)
        return self._sentence_utility(answers, lambda: self._frozen_head)

    @torch.no_grad()
    def per_token(
        self, sigma: float, max_norm: float, encoder: PrivacyEncoder | None
    ) -> TokenFinding:
        layer = NoiseLayer(sigma, max_norm, seed=int(self.rng.integers(2**63)))
        encode = nn.Identity() if encoder is None else encoder
        noisy, clipped = layer(self.table[self.ids]), clip_rows(self.table, max_norm)
        sent = encode(noisy)
        best = posterior(noisy, clipped, self.table, self.table.new_tensor(self.prior), sigma)

        def utility(vectors: Tensor) -> float:
            return self.utility(self.host.answers(self.test.texts, vectors))

        def recovered(guesses: Tensor) -> float:
            return _share(guesses == self.ids)

        bare = recovered(nearest_neighbour(noisy, clipped))
        return TokenFinding(
            sigma=sigma,
            token_epsilon=layer.epsilon(self.delta),
            text_epsilon=layer.epsilon(self.delta, self.text_length),
            best_guess=recovered(best.best_guess),
            trained=recovered(self._trained_guesses(sent, clipped, sigma, encode)),
            nearest=bare if encoder is None else recovered(nearest_neighbour(sent, self.table)),
            nearest_without_encoder=bare,
            utility_noise=utility(noisy),
            utility_encoder=None if encoder is None else utility(sent),
            utility_denoised=utility(best.mean),
        )

    @torch.no_grad()
    def pooled(self, sigma: float) -> PooledFinding:
        """The client runs the model itself, and sends one noisy vector of unit norm."""
        layer = NoiseLayer(sigma, 1.0, seed=int(self.rng.integers(2**63)))
        sent = layer(self.clean)
        return PooledFinding(
            sigma=sigma,
            text_epsilon=layer.epsilon(self.delta),
            recovered=self._words_found(sent, sigma),
            utility=self._sentence_utility(sent, lambda: self._noisy_head(sigma)),
        )

    def _sentence_utility(
        self, answers: Tensor, head: Callable[[], Callable[[Tensor], Tensor]]
    ) -> float:
        if self.test.labels is None:
            return float(nn.functional.cosine_similarity(answers, self.clean).mean())
        return float(np.mean(to_host(head()(answers).argmax(1)) == self.test.labels))

    @cached_property
    def _public_embeddings(self) -> Tensor:
        return self.host.answers(self.public.texts)

    @cached_property
    def _frozen_head(self) -> Callable[[Tensor], Tensor]:
        """Softmax regression on clean embeddings, solved to its optimum."""
        head = RemovableClassifier(l2_reg=_HEAD_L2_REG, random_state=0)
        return head.fit(self._public_embeddings, self.public.labels).predict_proba

    def _noisy_head(self, sigma: float) -> Callable[[Tensor], Tensor]:
        labels = self.public.labels
        assert labels is not None
        classes = int(labels.max()) + 1
        return self._fit_on_pooled(
            sigma, lambda rows: self._one_hot(labels[rows], classes), _HEAD_L2_REG
        )

    def _trained_guesses(
        self, sent: Tensor, clipped: Tensor, sigma: float, encode: nn.Module
    ) -> Tensor:
        """This attacker runs the encoder on noisy tokens of its own, and learns to undo it."""
        odds = self.prior[self.known] / self.prior[self.known].sum()

        def draw() -> tuple[Tensor, Tensor]:
            chosen = self.rng.choice(len(odds), _BATCH, p=odds)
            vectors = encode(self._with_noise(clipped[self.known[chosen]], sigma))
            return vectors, self._one_hot(chosen, len(odds))

        probe = fit_probe(draw, self.steps)
        guesses = torch.cat([probe(part).argmax(1) for part in sent.split(_BATCH)])
        return self.ids.new_tensor(self.known)[guesses]

    def _words_found(self, sent: Tensor, sigma: float) -> float:
        """Told that a text has m distinct tokens, this attacker names m, in any order."""
        columns = np.full(len(self.table), len(self.known))  # the last stands for all the rest
        columns[self.known] = np.arange(len(self.known))
        public = [columns[to_host(private_ids([text]))] for text in self.public.texts]

        def bags(rows: Array) -> Tensor:
            bag = np.zeros((len(rows), len(self.known) + 1), dtype=np.float32)
            for i, row in enumerate(rows):
                bag[i, public[row]] = 1
            return nn.functional.normalize(self.table.new_tensor(bag[:, :-1]), p=1, dim=1)

        probe = self._fit_on_pooled(sigma, bags, l2_reg=0.0)
        found = total = 0
        for text, vector in zip(self.test.texts, sent, strict=True):
            own = np.unique(to_host(private_ids([text])))
            named = self.known[to_host(probe(vector).topk(min(len(own), len(self.known))).indices)]
            found, total = found + int(np.isin(own, named).sum()), total + len(own)
        return found / total

    def _fit_on_pooled(
        self, sigma: float, targets: Callable[[Array], Tensor], l2_reg: float
    ) -> Callable[[Tensor], Tensor]:
        def draw() -> tuple[Tensor, Tensor]:
            rows = self.rng.integers(len(self.public.texts), size=_BATCH)
            return self._with_noise(self._public_embeddings[rows], sigma), targets(rows)

        return fit_probe(draw, self.steps, l2_reg)

    def _with_noise(self, x: Tensor, sigma: float) -> Tensor:
        return x + sigma * x.new_tensor(self.rng.standard_normal(x.shape, dtype=np.float32))

    def _one_hot(self, indices: Array, classes: int) -> Tensor:
        return self.table.new_zeros(len(indices), classes).scatter_(
            1, self.ids.new_tensor(indices)[:, None], 1.0
        )


def _share(hits: Tensor) -> float:
    return float(hits.double().mean())
