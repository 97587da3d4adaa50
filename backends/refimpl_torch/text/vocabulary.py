"""From texts to padded token ids, and from those to embeddings."""

import hashlib
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import ROUND_UP, Context
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from refimpl.dispatch import Array, to_host
from refimpl.encoder.posterior import Mixture, token_prior


class Tokens(NamedTuple):
    """One text, or a padded batch of them."""

    ids: Tensor
    attention: Tensor  # false at padding
    private: Tensor  # false at padding, and at the tokens that the tokenizer adds to every text


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Any
    table: Tensor  # each token's embedding, in float32
    max_length: int

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(np.ascontiguousarray(to_host(self.table), "<f4").data).hexdigest()

    @property
    def largest_norm(self) -> float:
        """A `max_norm` that clips no token, rounded up so that every machine finds the same."""
        largest = float(self.table.double().norm(dim=1).max()) * (1 + 1e-6)
        return float(Context(prec=4, rounding=ROUND_UP).create_decimal(largest))

    def tokenise(
        self, texts: Sequence[str], too_long: Literal["refuse", "cut", "split"]
    ) -> list[Tokens]:
        # Unlike a list of special ids, this mask leaves [UNK] and a typed "[SEP]" private.
        options = {"return_special_tokens_mask": True, "verbose": False}
        encoded = self.tokenizer(list(texts), **options)
        if long := [i for i, ids in enumerate(encoded["input_ids"]) if len(ids) > self.max_length]:
            limit = f"the model's limit of {self.max_length} tokens"
            if too_long == "refuse":
                raise ValueError(f"text {long[0]} is longer than {limit}; shorten or split it")
            if too_long == "cut":
                warnings.warn(f"{len(long)} of the texts were cut to {limit}", stacklevel=2)
            options |= {"truncation": True, "return_overflowing_tokens": too_long == "split"}
            encoded = self.tokenizer(list(texts), max_length=self.max_length, **options)
        tokens = []
        for ids, added in zip(encoded["input_ids"], encoded["special_tokens_mask"], strict=True):
            flags = torch.tensor(added, dtype=torch.bool)
            tokens.append(Tokens(torch.tensor(ids).long(), torch.ones_like(flags), ~flags))
        return tokens

    def pad(self, texts: Sequence[Tokens], side: str = "right") -> Tokens:
        columns = (pad_sequence(list(part), True, 0, side) for part in zip(*texts, strict=True))
        return Tokens(*(column.to(self.table.device) for column in columns))

    def embed(self, batch: Tokens, private: Tensor | None = None) -> Tensor:
        """Embed a batch, with zeros at padding and the rows of `private` at private positions."""
        vectors = self.table[batch.ids].masked_fill(~batch.attention[..., None], 0)
        return vectors if private is None else vectors.index_put((batch.private,), private)

    def counts(self, texts: Sequence[Tokens]) -> Array:
        """How often each token is private in these texts."""
        return np.bincount(to_host(private_ids(texts)), minlength=len(self.table))

    def mixture(self, public: Sequence[Tokens], sigma: float, max_norm: float) -> Mixture:
        """The distribution of a noisy token, if tokens are as frequent as in the public texts."""
        counts = self.counts(public)
        if not counts.any():
            raise ValueError("the public texts hold no tokens to count")
        return Mixture.of(self.table, token_prior(counts), sigma, max_norm)


def checked_texts(texts: Iterable[str], name: str = "text") -> list[str]:
    # A string would be read as its characters, and a data frame as its column names.
    if isinstance(texts, str) or not isinstance(texts, Iterable) or getattr(texts, "ndim", 1) != 1:
        raise TypeError(f"the {name}s must be a list of strings, not a {type(texts).__name__}")
    if not (texts := list(texts)):
        raise ValueError(f"there is no {name}: the list is empty")
    for i, text in enumerate(texts):
        if not isinstance(text, str):
            raise TypeError(f"{name} {i} must be a string, not a {type(text).__name__}")
    return texts


def private_ids(texts: Sequence[Tokens]) -> Tensor:
    return torch.cat([text.ids[text.private] for text in texts])


def batch_by_length(
    texts: Sequence[Tokens], order: Sequence[int], size: int
) -> Iterator[list[int]]:
    """Batches of about `size` tokens that need little padding; `order` breaks ties."""
    batch: list[int] = []
    for i in sorted(order, key=lambda i: len(texts[i].ids)):
        if batch and (len(batch) + 1) * len(texts[i].ids) > size:
            yield batch
            batch = []
        batch.append(i)
    yield batch
