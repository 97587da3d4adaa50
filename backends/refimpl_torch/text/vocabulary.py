"""From texts to padded token ids, and from those to embeddings."""

import hashlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import ROUND_UP, Context
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from refimpl.dispatch import Array, to_host


class Tokens(NamedTuple):
    """One text, or a padded batch of them."""

    ids: Tensor
    attention: Tensor
    """False at padding."""
    private: Tensor
    """False at padding and at the tokens that the tokenizer adds to every text."""


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Any
    table: Tensor
    """Each token's embedding, in float32."""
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
        """With zeros at padding, and the rows of `private` at the private positions."""
        vectors = self.table[batch.ids].masked_fill(~batch.attention[..., None], 0)
        return vectors if private is None else vectors.index_put((batch.private,), private)

    def counts(self, texts: Sequence[Tokens]) -> Array:
        """How often each token is private in these texts."""
        return np.bincount(to_host(private_ids(texts)), minlength=len(self.table))


def private_ids(texts: Sequence[Tokens]) -> Tensor:
    return torch.cat([text.ids[text.private] for text in texts])


def like_lengths(texts: Sequence[Tokens], order: Sequence[int], budget: int) -> Iterator[list[int]]:
    """Batches of about `budget` tokens that need little padding; `order` breaks ties."""
    batch: list[int] = []
    for i in sorted(order, key=lambda i: len(texts[i].ids)):
        if batch and (len(batch) + 1) * len(texts[i].ids) > budget:
            yield batch
            batch = []
        batch.append(i)
    yield batch
