"""A model of the public text: each token's probability, given the few tokens before it.

The probabilities are those of interpolated Kneser-Ney smoothing. After a context h,

    P(w | h) = max(count(hw) − D, 0) / count(h) + λ(h) · P(w | h without its first token),

where D is the discount and λ(h) is the mass that is left. Below the highest order, an n-gram
counts once for each distinct token that precedes it. There are three departures:

- The lowest order is `token_prior`, so that a token that the public text lacks stays possible.
- A step through λ forgets the token that it drops. That makes this a hidden Markov model whose
  states are the public n-grams, and whose step is two sparse products. It changes nothing up to
  order 2.
- Only the commonest n-grams of each order are kept, and the mass of the others goes to λ. So the
  cost of a step does not grow with the public text.
"""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from refimpl.dispatch import Array
from refimpl.encoder.posterior import token_prior

_ORDER = 3
_MAX_NGRAMS = 2**17  # of each order
_NONE = -1  # in place of a state


class NgramModel:
    """A hidden Markov model. One more token, the last, stands between texts."""

    def __init__(self, tokens: Array, back_off: sparse.csr_array, extend: sparse.csr_array) -> None:
        self.tokens = tokens  # the token that each state ends in
        # The first leads from a state to itself and its suffixes, by products of λ. The second
        # leads from each of these contexts to the state after one more token.
        self._steps = back_off, extend
        self._steps_back = extend.T, back_off.T
        boundary = tokens.max()
        self.start = (np.arange(len(tokens)) == boundary).astype(float)  # the state before a text
        self.end = self.backward(
            (tokens == boundary).astype(float)
        )  # each state's chance to end it

    def forward(self, weights: Array) -> Array:
        """From weights on the states, those on the states one token later."""
        return self._steps[1] @ (self._steps[0] @ weights)

    def backward(self, values: Array) -> Array:
        """From a value for each state, the value that each state expects one token later."""
        return self._steps_back[1] @ (self._steps_back[0] @ values)

    def by_token(self, weights: Array) -> Array:
        """Add up the weights of the states that end in each token of the vocabulary."""
        return np.bincount(self.tokens, weights)[:-1]


def fit_ngrams(
    texts: Sequence[Array], vocabulary_size: int, order: int = _ORDER, max_ngrams: int = _MAX_NGRAMS
) -> NgramModel:
    """Count the n-grams of `texts`, which are arrays of token ids, up to a length of `order`."""
    boundary, empty = vocabulary_size, vocabulary_size + 1
    stream = np.concatenate([[boundary], *(np.append(text, boundary) for text in texts)])
    stream = stream.astype(np.int64)
    places = np.arange(len(stream))
    # A single token's state has its id. The empty context follows them, and is only passed through.
    tokens, suffixes = np.append(np.arange(empty), 0), np.full(empty + 1, empty)
    unigrams = _counts(stream[1:], stream[:-1] if order > 1 else places[1:], empty)
    arcs = [(np.full(empty, empty), np.arange(empty), token_prior(unigrams))]

    states = stream  # at each place, that of the n-gram that ends there
    for n in range(2, order + 1):
        ends = places[1:][(states[:-1] != _NONE) & ((stream[:-1] != boundary) | (n == 2))]
        codes, first, which, occurrences = np.unique(
            states[ends - 1] * empty + stream[ends], True, True, True
        )
        contexts, shorter = codes // empty, states[ends[first]]
        # Nothing precedes the start of a text, so there each occurrence counts.
        each_counts = (stream[ends - n + 1] == boundary) | (n == order)
        counts = _counts(which, np.where(each_counts, empty + ends, stream[ends - n]), len(codes))
        chances = (counts - _discount(counts)) / np.bincount(contexts, counts)[contexts]

        kept = np.argsort(-occurrences, kind="stable")
        kept = kept[shorter[kept] != _NONE][:max_ngrams]
        targets = shorter[kept]
        if n < order:
            targets = len(tokens) + np.arange(len(kept))
            tokens = np.append(tokens, codes[kept] % empty)
            suffixes = np.append(suffixes, shorter[kept])
            named, states = np.full(len(codes), _NONE), np.full(len(stream), _NONE)
            named[kept] = targets
            states[ends] = named[which]
        arcs.append((contexts[kept], targets, chances[kept]))

    sources, targets, chances = map(np.concatenate, zip(*arcs, strict=True))
    extend = sparse.csr_array((chances, (targets, sources)), shape=(len(tokens),) * 2)
    left = 1 - extend.sum(axis=0)
    left[empty] = 0
    return NgramModel(tokens, _back_off(suffixes, left, order), extend)


def _counts(ngrams: Array, predecessors: Array, size: int) -> Array:
    """For each of `size` n-grams, the number of its distinct predecessors."""
    pairs = np.unique(predecessors * size + ngrams)
    return np.bincount(pairs % size, minlength=size)


def _discount(counts: Array) -> float:
    """The usual estimate, kept from 0 and 1, which a tiny or repeated text would give."""
    once, twice = np.sum(counts == 1), np.sum(counts == 2)
    return float(np.clip(once / max(once + 2 * twice, 1), 0.5, 0.9))


def _back_off(suffixes: Array, left: Array, order: int) -> sparse.csr_array:
    """I + L + L² + …, where L drops a context's first token with the weight `left`."""
    size = len(suffixes)
    drop = sparse.csr_array((left, (suffixes, np.arange(size))), shape=(size, size))
    total = identity = sparse.eye_array(size, format="csr")
    for _ in range(order):
        total = identity + drop @ total
    return total
