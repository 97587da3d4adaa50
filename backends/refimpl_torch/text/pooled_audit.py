"""The audit of a client who runs the model itself, and sends one vector for a whole text.

Pooled noise and the codebook face the same attackers, so that their figures can be compared.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from refimpl import CodebookNoise
from refimpl.dispatch import Array, to_host
from refimpl.encoder.report import (
    CODEBOOK,
    LABELLED_CODEBOOK,
    NOTHING,
    POOLED,
    Choice,
    CodebookResult,
    PooledResult,
)
from refimpl_torch.encoder.noise_layer import NoiseLayer
from refimpl_torch.text.auditor import HEAD_L2_REG, Auditor, Head
from refimpl_torch.text.probe import BATCH, fit_probe, one_hot, with_noise

# Returns some of the public texts' indices, and what a client would send for each.
Examples = Callable[[], tuple[Array, Tensor]]
_SPREADS = (0.01, 0.03, 0.1)  # guesses at the variance between similar texts of unit norm


@torch.no_grad()
def audit_pooled(auditor: Auditor, sigma: float) -> PooledResult:
    """The client adds noise to the embedding, and the host trains its head on noisy ones."""
    rng = auditor.rng(POOLED, sigma)
    layer = NoiseLayer(sigma, 1.0, seed=int(rng.integers(2**63)))
    sent = layer(auditor.clean)
    examples = _examples(auditor, lambda x: with_noise(x, sigma, rng), rng)
    recovered = _tokens_found(auditor, sent, examples, sigma)
    head = None if auditor.public.labels is None else _noisy_head(auditor, examples)
    return PooledResult(sigma, layer.epsilon(auditor.delta), recovered, auditor.utility(sent, head))


@torch.no_grad()
def audit_codebook(auditor: Auditor, epsilon: float, labelled: bool) -> CodebookResult:
    """The client sends a codeword, and the host keeps the head that it has for clean embeddings."""
    rng = auditor.rng(LABELLED_CODEBOOK if labelled else CODEBOOK, epsilon)
    codebook = CodebookNoise(epsilon, seed=int(rng.integers(2**63)))
    codebook.fit(auditor.public_embeddings, auditor.public.labels if labelled else None)
    sent = codebook(auditor.clean)
    recovered = _tokens_found(auditor, sent, _examples(auditor, codebook, rng))
    return CodebookResult(
        epsilon, labelled, len(codebook.codewords_), recovered, auditor.utility(sent)
    )


@torch.no_grad()
def audit_blind(auditor: Auditor) -> Choice:
    """The host sees nothing. It names the commonest tokens, and the commonest class."""
    found = auditor.found(np.empty((len(auditor.lengths), 0), dtype=int))
    if auditor.public.labels is None:
        utility = auditor.utility(auditor.public_embeddings.mean(0).expand_as(auditor.clean))
    else:
        utility = float(np.mean(auditor.test.labels == np.bincount(auditor.public.labels).argmax()))
    return Choice(NOTHING, None, 0.0, 0.0, found, utility)


def _examples(
    auditor: Auditor, send: Callable[[Tensor], Tensor], rng: np.random.Generator
) -> Examples:
    def examples() -> tuple[Array, Tensor]:
        rows = rng.integers(len(auditor.public.texts), size=BATCH)
        return rows, send(auditor.public_embeddings[rows])

    return examples


def _tokens_found(auditor: Auditor, sent: Tensor, examples: Examples, sigma: float = 0.0) -> float:
    """By the best of the attackers, each of whom scores every token of the public texts."""
    bags = auditor.public_bags[:, auditor.known]

    def draw() -> tuple[Tensor, Tensor]:
        rows, vectors = examples()
        return vectors, nn.functional.normalize(vectors.new_tensor(bags[rows].toarray()), p=1)

    def by_neighbours(vectors: Tensor, variance: float) -> Tensor:
        """As if the text's embedding were a public one plus Gaussian noise."""
        weights = (vectors @ auditor.public_embeddings.mT / variance).softmax(1)
        return vectors.new_tensor(to_host(weights) @ bags)

    def found(score: Callable[[Tensor], Tensor]) -> float:
        most = min(max(auditor.lengths), len(auditor.known))
        best = torch.cat([score(part).topk(most).indices for part in sent.split(BATCH)])
        return auditor.found(auditor.known[to_host(best)])

    neighbours = (partial(by_neighbours, variance=sigma**2 + spread) for spread in _SPREADS)
    return max(found(fit_probe(draw, auditor.steps)), *map(found, neighbours))


def _noisy_head(auditor: Auditor, examples: Examples) -> Head:
    labels = auditor.public.labels

    def draw() -> tuple[Tensor, Tensor]:
        rows, vectors = examples()
        return vectors, one_hot(labels[rows], int(labels.max()) + 1, like=vectors)

    return fit_probe(draw, auditor.steps, HEAD_L2_REG)
