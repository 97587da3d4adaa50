"""`TextClient`: from a text to the embeddings that may leave the client."""

import copy
import os
from collections.abc import Iterable
from typing import Any, Self
from weakref import WeakSet

import torch
from torch import Tensor

from refimpl import checks
from refimpl.algorithms.privacy_encoder import Mixture, token_prior
from refimpl.embedding import checked_texts
from refimpl.encoder.weights import TrainedFor
from refimpl_torch.backend import usable_device
from refimpl_torch.nn import NoiseLayer, PosteriorMean, PrivacyEncoder
from refimpl_torch.text.frozen_model import PathLike, Tokens, load_model

EncoderOrPath = PrivacyEncoder | PathLike

TRAINED_HERE: WeakSet[PrivacyEncoder] = WeakSet()
"""The encoders whose σ and model the user chose in this process."""


class TextClient:
    """Tokenises texts, and sends each token's embedding through a `NoiseLayer` and an encoder.

    A token's sensitivity is twice the encoder's `max_norm`. Each text's number of tokens is
    public, and so are the tokens that the tokenizer adds to every text, such as [CLS]. One that the
    user typed gets noise, as the unknown token does. No sentence-transformers prompt is added.

    Parameters
    ----------
    encoder
        An encoder from `train_encoder`, or its file. To do without, call `from_public_texts`.
    model
        The host's model, as a hub name or a folder. Only its tokenizer and token embeddings are
        kept, and those must be the embeddings that the encoder was trained for.
    sigma
        The noise on each entry. It and `model` decide ε, so they never come from a file, which the
        host may have made. Only an encoder that `train_encoder` has just returned gives defaults.
    seed
        An integer repeats a run. Whoever knows or guesses it can subtract the noise.
    padding_side
        "right", or "left" for generation.
    device
        The torch device that runs the encoder and holds the results.

    Examples
    --------
    >>> from refimpl_torch import TextClient
    >>> client = TextClient("encoder.safetensors", model=name, sigma=0.25)  # doctest: +SKIP
    >>> sorted(client(["My card has not arrived."]))  # doctest: +SKIP
    ['attention_mask', 'inputs_embeds']
    """

    def __init__(
        self,
        encoder: EncoderOrPath,
        *,
        model: PathLike | None = None,
        sigma: float | None = None,
        seed: int | None = None,
        padding_side: str = "right",
        device: str | torch.device = "cpu",
    ) -> None:
        _check_side(padding_side)
        network, trained_for = load_trained(encoder, device)
        if None in (sigma, model) and encoder not in TRAINED_HERE:
            raise ValueError(
                "pass sigma= and model=: they decide epsilon, so they must be your choice, and not "
                f"that of whoever made the encoder, which has sigma={trained_for.sigma:g} and "
                f"model={trained_for.model!r:.200}"
            )
        sigma = checks.positive("sigma", trained_for.sigma if sigma is None else sigma)
        self.noise_layer = NoiseLayer(sigma, trained_for.max_norm, network, seed)
        expect_noise(network, sigma)
        frozen = load_model(model or trained_for.model, trained_for.task, device)
        frozen.check_match(trained_for)
        self._vocabulary, self._side = frozen.vocabulary, padding_side

    @classmethod
    def from_public_texts(
        cls,
        public_texts: Iterable[str],
        *,
        model: PathLike,
        sigma: float,
        max_norm: float | None = None,
        task: str | None = None,
        seed: int | None = None,
        padding_side: str = "right",
        device: str | torch.device = "cpu",
    ) -> Self:
        """A client that needs no encoder: it sends the posterior mean of each noisy token.

        Parameters
        ----------
        public_texts
            Texts like those that will be sent, in which the tokens are counted. They get no
            protection: what is sent reveals the counts.
        model, sigma, max_norm, task
            As in `train_encoder`.
        seed, padding_side, device
            As in `TextClient`.
        """
        _check_side(padding_side)
        public_texts = checked_texts(public_texts, "public text")
        client = cls.__new__(cls)
        sigma = checks.positive("sigma", sigma)
        client.noise_layer = layer = NoiseLayer(sigma, max_norm, seed=seed)
        vocabulary = load_model(model, task, device).vocabulary
        counts = vocabulary.counts(vocabulary.tokenise(public_texts, "split"))
        layer.max_norm = layer.max_norm or vocabulary.largest_norm
        layer.post_processor = PosteriorMean(
            Mixture.of(vocabulary.table, token_prior(counts), sigma, layer.max_norm)
        )
        client._vocabulary, client._side = vocabulary, padding_side
        return client

    @torch.no_grad()
    def __call__(self, texts: str | Iterable[str]) -> dict[str, Tensor]:
        """Return the host model's arguments, `inputs_embeds` and `attention_mask`, as a batch."""
        batch = self._vocabulary.pad(self._tokenise(texts), self._side)
        protected = self.noise_layer(self._vocabulary.table[batch.ids[batch.private]])
        return {
            "inputs_embeds": self._vocabulary.embed(batch, protected),
            "attention_mask": batch.attention.long(),
        }

    def epsilon(self, texts: str | Iterable[str], delta: float = 1e-5) -> float:
        """The ε of sending all these texts once, against any others of the same token counts."""
        positions = sum(int(text.private.sum()) for text in self._tokenise(texts))
        return self.noise_layer.epsilon(delta, positions)

    def _tokenise(self, texts: str | Iterable[str]) -> list[Tokens]:
        texts = checked_texts([texts] if isinstance(texts, str) else texts)
        tokens = self._vocabulary.tokenise(texts, too_long="refuse")
        for i, found in enumerate(tokens):
            if not len(found.ids):
                raise ValueError(f"text {i} has no tokens, and this model needs at least one")
        return tokens


def load_trained(source: EncoderOrPath, device: Any) -> tuple[PrivacyEncoder, TrainedFor]:
    """Open an encoder's file, or copy an encoder so that the caller's own stays as it is."""
    device = usable_device(device)
    if isinstance(source, PrivacyEncoder):
        encoder, source = copy.deepcopy(source).to(device), "the encoder"
    elif isinstance(source, str | os.PathLike):
        encoder = PrivacyEncoder.from_pretrained(source, map_location=device)
    else:
        raise TypeError(f"an encoder must be a refimpl_torch.PrivacyEncoder or a path: {source!r}")
    if encoder.trained_for is None:
        raise ValueError(f"{source} names no model and no sigma; make one with train_encoder")
    return encoder.eval(), encoder.trained_for


def expect_noise(encoder: PrivacyEncoder, sigma: float) -> None:
    """Tell the encoder's posterior, if it has one, the σ of the vectors that it will be given."""
    if encoder.vocab_size:
        encoder.posterior.sigma.fill_(sigma)


def _check_side(padding_side: str) -> None:
    if padding_side not in ("left", "right"):
        raise ValueError(f"padding_side must be 'left' or 'right', not {padding_side!r}")
