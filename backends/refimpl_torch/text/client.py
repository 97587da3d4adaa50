"""`TextClient`: from a text to the embeddings that may leave the client."""

import os
from collections.abc import Iterable

import torch
from torch import Tensor

from refimpl.encoder.record import TrainedFor
from refimpl_torch.backend import usable_device
from refimpl_torch.encoder.noise_layer import NoiseLayer
from refimpl_torch.encoder.privacy_encoder import PrivacyEncoder
from refimpl_torch.text.host import load_host
from refimpl_torch.text.vocabulary import Tokens


class TextClient:
    """Tokenises texts, and sends each token's embedding through a `NoiseLayer` and an encoder.

    A token's sensitivity is twice the encoder's `max_norm`. Each text's number of tokens is
    public, and so are the tokens that the tokenizer adds to every text, such as [CLS].

    Parameters
    ----------
    encoder
        A file from `refimpl encoder train`.
    model
        The host's model, as a hub name or a folder; by default the one that the file names. Only
        its tokenizer and token embeddings are kept.
    sigma
        By default the file's. Set it if the file comes from the host.
    seed
        An integer repeats a run. Whoever knows or guesses it can subtract the noise.
    padding_side
        "right", or "left" for generation.
    device
        Where the encoder runs, and the results lie.
    """

    def __init__(
        self,
        encoder: str | os.PathLike[str],
        *,
        model: str | os.PathLike[str] | None = None,
        sigma: float | None = None,
        seed: int | None = None,
        padding_side: str = "right",
        device: str | torch.device = "cpu",
    ) -> None:
        if padding_side not in ("left", "right"):
            raise ValueError(f"padding_side must be 'left' or 'right', not {padding_side!r}")
        network, trained_for = load_trained(encoder, usable_device(device))
        sigma = trained_for.sigma if sigma is None else sigma
        self.noise_layer = NoiseLayer(sigma, trained_for.max_norm, network, seed)
        host = load_host(os.fspath(model or trained_for.model), trained_for.task, device)
        host.check_match(trained_for)
        self._vocabulary, self._side = host.vocabulary, padding_side

    @torch.no_grad()
    def __call__(self, texts: str | Iterable[str]) -> dict[str, Tensor]:
        """`inputs_embeds` and `attention_mask`, with a batch axis: the host model's arguments."""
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
        texts = (
            list(texts) if isinstance(texts, Iterable) and not isinstance(texts, str) else [texts]
        )
        if not texts:
            raise ValueError("there is no text to protect")
        for i, text in enumerate(texts):
            if not isinstance(text, str):
                raise TypeError(f"text {i} must be a string, not a {type(text).__name__}")
        tokens = self._vocabulary.tokenise(texts, too_long="refuse")
        for i, found in enumerate(tokens):
            if not len(found.ids):
                raise ValueError(f"text {i} has no tokens, and this model needs at least one")
        return tokens


def load_trained(
    path: str | os.PathLike[str], device: torch.device
) -> tuple[PrivacyEncoder, TrainedFor]:
    encoder = PrivacyEncoder.from_pretrained(path, map_location=device)
    if encoder._trained_for is None:
        raise ValueError(f"{path} names no model and no sigma; make one with refimpl encoder train")
    return encoder.eval(), encoder._trained_for
