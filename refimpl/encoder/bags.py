"""Tokens found: the one measure of a leak that fits every mechanism, since it ignores their order.

The attacker is told that a text has m distinct tokens, and names m. Common words are found even
by one who sees nothing, so a figure means little without that attacker's beside it.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from scipy import sparse

from refimpl.dispatch import Array


def bags_of(texts: Sequence[Array], vocabulary_size: int) -> sparse.csr_array:
    """A row for each text, with a 1 for each token that it holds."""
    rows = np.repeat(np.arange(len(texts)), [len(text) for text in texts])
    entries = np.ones(len(rows), dtype=np.float32), (rows, np.concatenate(texts))
    return sparse.csr_array(entries, shape=(len(texts), vocabulary_size)).sign()


def commonest(bags: sparse.csr_array) -> Array:
    """All tokens, by the number of texts that hold them: the ranking of a blind attacker."""
    return np.argsort(-bags.sum(axis=0), kind="stable")


def share_found(texts: Sequence[Array], rankings: Iterable[Array], blind: Array) -> float:
    """The share of the texts' distinct tokens that lead their rankings.

    A ranking may repeat a token. One that is too short goes on with `blind`.
    """
    found = total = 0
    for text, ranking in zip(texts, rankings, strict=True):
        own = set(text.tolist())
        named = list(dict.fromkeys([*ranking.tolist(), *blind[: len(own)].tolist()]))[: len(own)]
        found, total = found + len(own.intersection(named)), total + len(own)
    return found / total
