"""A causal language model as the prior of the audit's beam search, over the host model's tokens.

The two may have different tokenizers. A host's token is then spelled in the language model's
tokens, its *pieces*. The tokens that begin with the same piece share that piece's probability,
and all the pieces are read as context for the next token.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy import sparse

from refimpl.dispatch import Array, to_host
from refimpl_torch.text.frozen_model import FrozenModel, PathLike, load_model

_CACHE_NAMES = {"cache", "past_key_values"}  # by the version of transformers
_MAX_CONTEXT = 256  # pieces, which bounds the cache
_MAX_PIECES = 8  # of one token
_EXTRA_PIECE = 0.1  # a token's share of its first piece falls by this for each further piece


def load_language_model(name: PathLike, device: Any) -> FrozenModel:
    # The config decides the task: a masked model would load as a causal one, and predict nonsense.
    model = load_model(name, None, device)
    if model.task != "causal":
        raise ValueError(
            f"the language model {model.name!r} does not predict the next token; "
            "name a causal one, such as distilbert/distilgpt2"
        )
    if not _arguments(model) & _CACHE_NAMES or "position_ids" not in _arguments(model):
        raise ValueError(
            f"the language model {model.name!r} does not take a cache and position_ids, "
            "which the beam search needs; name another, such as distilbert/distilgpt2"
        )
    return model


class NextToken:
    """A `refimpl.encoder.context.LanguageModel`. `prior` is each host token's public frequency."""

    def __init__(self, model: FrozenModel, host_tokenizer: Any, prior: Array) -> None:
        self._model, tokenizer = model.model, model.vocabulary.tokenizer
        self._device = model.vocabulary.table.device
        self._window = min(_MAX_CONTEXT, model.vocabulary.max_length)
        self._first = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in _arguments(model) else {}
        self._cache_name = min(_arguments(model) & _CACHE_NAMES)
        pieces, groups = _spell(host_tokenizer, tokenizer, len(prior))
        self._pieces = [own[: min(_MAX_PIECES, self._window // 2)] for own in pieces]
        self._groups, self._shares = _sharing(pieces, groups, prior)
        self.start()

    def start(self) -> None:
        self._readings = [self._first]
        self._cache: Any = None
        self._attention = torch.ones(1, 0, dtype=torch.long, device=self._device)

    @torch.no_grad()
    def extend(self, parents: Array, tokens: Array) -> Array:
        new = [self._pieces[token] for token in tokens]
        self._readings = [self._readings[i] + own for i, own in zip(parents, new, strict=True)]
        rows = torch.as_tensor(parents, device=self._device)
        self._attention = self._attention[rows]
        if self._cache is None or self._attention.shape[1] + max(map(len, new)) > self._window:
            # The model starts afresh, on the latest pieces. They leave room for those to come.
            new = self._readings = [own[-(self._window // 2) :] for own in self._readings]
            self._cache, self._attention = None, self._attention[:, :0]
        else:
            self._cache.reorder_cache(rows)
        chances = to_host(self._read(new).softmax(1))[:, : self._groups.shape[1]]
        return (self._shares @ (self._groups @ chances.T)).T

    def _read(self, pieces: Sequence[list[int]]) -> torch.Tensor:
        """Add a row of pieces to each reading in the cache, and return the logits after them."""
        width = max(map(len, pieces))
        padded = self._attention.new_tensor([[-1] * (width - len(own)) + own for own in pieces])
        self._attention = torch.cat([self._attention, (padded >= 0).long()], dim=1)
        outputs = self._model(
            input_ids=padded.clamp(min=0),
            attention_mask=self._attention,
            position_ids=(self._attention.cumsum(1)[:, -width:] - 1).clamp(min=0),
            use_cache=True,
            **{self._cache_name: self._cache},
            **self._options,
        )
        self._cache = outputs[self._cache_name]
        logits: torch.Tensor = outputs.logits[:, -1]
        return logits


def _arguments(model: FrozenModel) -> set[str]:
    return set(inspect.signature(model.model.forward).parameters)


def _spell(host: Any, tokenizer: Any, count: int) -> tuple[list[list[int]], Array]:
    """Each host token's pieces, and for each piece a group of those that the host reads alike."""
    if host.get_vocab() == tokenizer.get_vocab():
        pieces, groups = [[token] for token in range(len(host))], np.arange(len(tokenizer))
    else:
        wanted, offered = _spellings(host), _spellings(tokenizer)
        if host.tokenize("A") == host.tokenize("a"):
            offered = [text.lower() for text in offered]
        # A group goes by its first piece, which as a rule is the commonest: " I", and not " i".
        firsts: dict[str, int] = {}
        groups = np.array([firsts.setdefault(text, piece) for piece, text in enumerate(offered)])
        split = tokenizer(wanted, add_special_tokens=False)["input_ids"]
        pieces = [
            [firsts[text]] if text in firsts else own
            for text, own in zip(wanted, split, strict=True)
        ]
    # A table may have spare rows, and a token may spell nothing. Any piece will do for those.
    return [own or [0] for own in pieces + [[]] * (count - len(pieces))][:count], groups


def _spellings(tokenizer: Any) -> list[str]:
    """What each token adds to a text, with the space before it if it begins a word."""
    before = tokenizer("a", add_special_tokens=False)["input_ids"]
    texts = tokenizer.batch_decode([[*before, token] for token in range(len(tokenizer))])
    start = len(tokenizer.decode(before))
    return [text[start:] for text in texts]


def _sharing(
    pieces: Sequence[list[int]], groups: Array, prior: Array
) -> tuple[sparse.csr_array, sparse.csr_array]:
    """Two matrices: from the pieces' probabilities to their groups', and on to the tokens'."""
    first = groups[[own[0] for own in pieces]]
    weights = prior * _EXTRA_PIECE ** np.minimum([len(own) for own in pieces], _MAX_PIECES)
    shares = weights / np.bincount(first, weights)[first]
    gather = sparse.csr_array((np.ones(len(groups)), (groups, np.arange(len(groups)))))
    shape = len(pieces), gather.shape[0]
    return gather, sparse.csr_array((shares, (np.arange(len(pieces)), first)), shape=shape)
