"""The frozen model that someone else hosts: its tokens, their embeddings, and its outputs."""

import hashlib
import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import ROUND_UP, Context
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from refimpl.dispatch import Array, to_host
from refimpl.embedding import loading
from refimpl.encoder.weights import TASKS, TrainedFor
from refimpl_torch.backend import usable_device

PathLike = str | os.PathLike[str]

_BATCH_TOKENS = 1024
_TEMPERATURE = 0.5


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
        """How often each token is private in these public texts."""
        if not len(ids := to_host(private_ids(texts))):
            raise ValueError("the public texts hold no tokens to learn from")
        return np.bincount(ids, minlength=len(self.table))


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


class FrozenModel(ABC):
    task: str

    def __init__(self, name: str, model: nn.Module, core: Any, tokenizer: Any, limit: int) -> None:
        self.name, self.model = name, model.eval().requires_grad_(False)
        embedding = core.get_input_embeddings()
        # The table is read through the layer, since some models scale its output.
        table = embedding(torch.arange(len(embedding.weight), device=embedding.weight.device))
        limit = min(limit, getattr(core.config, "max_position_embeddings", None) or limit)
        self.vocabulary = Vocabulary(tokenizer, table, limit)

    @abstractmethod
    def loss(self, vectors: Tensor, clean: Tensor, attention: Tensor) -> Tensor:
        """A smooth stand-in for how far `predict` on `vectors` is from that on `clean`."""

    @abstractmethod
    def _predict_batch(self, vectors: Tensor, attention: Tensor) -> Sequence[Tensor]:
        """For each text of a batch, the rows that it adds to the result of `predict`."""

    @torch.no_grad()
    def predict(self, texts: Sequence[Tokens], private: Tensor | None = None) -> Tensor:
        """`private` replaces the embeddings of the texts' private tokens, in order."""
        own = None if private is None else private.split([int(t.private.sum()) for t in texts])
        found: dict[int, Tensor] = {}
        for members in batch_by_length(texts, range(len(texts)), _BATCH_TOKENS):
            batch = self.vocabulary.pad([texts[i] for i in members])
            replaced = None if own is None else torch.cat([own[i] for i in members])
            rows = self._predict_batch(self.vocabulary.embed(batch, replaced), batch.attention)
            found.update(zip(members, rows, strict=True))
        return torch.cat([found[i] for i in range(len(texts))])

    def check_match(self, trained_for: TrainedFor) -> None:
        if trained_for.table_sha256 != self.vocabulary.sha256:
            raise ValueError(
                f"the token embeddings of {self.name!r} are not those that the encoder was "
                f"trained for, from {trained_for.model!r}"
            )


class SentenceModel(FrozenModel):
    """A sentence encoder, which predicts a text's embedding at unit norm."""

    task = "sentence"

    def loss(self, vectors: Tensor, clean: Tensor, attention: Tensor) -> Tensor:
        found, wanted = self._outputs(vectors, attention), self._outputs(clean, attention)
        errors = (
            (a - b).square().sum() / b.square().sum() for a, b in zip(found, wanted, strict=True)
        )
        return torch.stack(list(errors)).mean()

    def _predict_batch(self, vectors: Tensor, attention: Tensor) -> Sequence[Tensor]:
        return list(self._outputs(vectors, attention)[0][:, None])

    def _outputs(self, vectors: Tensor, attention: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.model({"inputs_embeds": vectors, "attention_mask": attention.long()})
        pooled = nn.functional.normalize(outputs["sentence_embedding"], dim=1)
        return pooled, outputs["token_embeddings"][attention]


class CausalModel(FrozenModel):
    """A causal language model, which predicts the likeliest next token at each position."""

    task = "causal"

    def loss(self, vectors: Tensor, clean: Tensor, attention: Tensor) -> Tensor:
        """Total variation, which at a temperature of 0 is the share of next tokens that change.

        The KL divergence hardly counts small errors, though they flip every close choice.
        """
        found, wanted = (self.logits(v, attention) / _TEMPERATURE for v in (vectors, clean))
        return (found.softmax(1) - wanted.softmax(1)).abs().sum(1).mean() / 2

    def _predict_batch(self, vectors: Tensor, attention: Tensor) -> Sequence[Tensor]:
        guesses = self.logits(vectors, attention).argmax(1)
        return list(guesses.split(attention.sum(1).tolist()))

    def logits(self, vectors: Tensor, attention: Tensor) -> Tensor:
        outputs = self.model(
            inputs_embeds=vectors, attention_mask=attention.long(), use_cache=False
        )
        logits: Tensor = outputs.logits[attention]
        return logits


def load_model(model_name: PathLike, task: str | None, device: Any) -> FrozenModel:
    """Load from the Hugging Face hub or a folder, in float32, running none of the model's code."""
    if not isinstance(model_name, str | os.PathLike):
        raise TypeError(f"model must be a hub name or a folder, not a {type(model_name).__name__}")
    if task not in (None, *TASKS):
        raise ValueError(f"task must be 'sentence', 'causal' or None, not {task!r}")
    name, device = os.fspath(model_name), usable_device(device)
    if device.type == "meta":
        raise ValueError("the meta device holds no values, so it cannot run a model")
    with loading(f"the model {name!r}"):
        from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        if config.is_encoder_decoder:
            raise ValueError("it is an encoder-decoder, not a sentence encoder or a causal model")
        generates = any(a.endswith(("CausalLM", "LMHeadModel")) for a in config.architectures or ())
        if task == "causal" or (task is None and generates):
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            model = AutoModelForCausalLM.from_pretrained(
                name, dtype=torch.float32, trust_remote_code=False
            ).to(device)
            return CausalModel(name, model, model, tokenizer, tokenizer.model_max_length)

        from sentence_transformers import SentenceTransformer

        model = SentenceTransformer(
            name, device=str(device), trust_remote_code=False, model_kwargs={"dtype": torch.float32}
        )
        core = model[0].auto_model
        return SentenceModel(name, model, core, model.tokenizer, model.max_seq_length)
