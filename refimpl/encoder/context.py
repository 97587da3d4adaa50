"""What a host can read from a whole text of noisy vectors, if it knows how tokens follow others.

Both attackers return a guess for each vector. The host knows where each text starts and ends.
"""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import Protocol

import numpy as np
from array_api_compat import array_namespace

from refimpl.dispatch import Array, to_host
from refimpl.encoder.ngrams import NgramModel

_SCORES_AT_A_TIME = 2**22
_MIN_LOG_LIKELIHOOD = -80.0  # beside the largest; smaller ones are subnormal in float32, and slow
_MIN_VARIANCE = 1e-30  # which float32 can still divide by
_MIN_SEGMENT = 32
_LANGUAGE_MODEL_SHARE = 0.5
_NEGLIGIBLE = 1e-4  # a reading this much less likely than the best leaves the beam


class LanguageModel(Protocol):
    def start(self) -> None:
        """Begin a text, with one reading that is empty."""

    def extend(self, parents: Array, tokens: Array) -> Array:
        """Make reading i from `parents[i]` and `tokens[i]`; give its next token's probabilities."""


class Likelihoods:
    """Row i holds exp(−‖noisy[i] − clipped[t]‖²/2σ²) for each token t, over its largest value.

    Rows are computed in blocks, of which two are kept.
    """

    def __init__(self, noisy: Array, clipped: Array, sigma: float) -> None:
        xp, size = array_namespace(noisy), max(1, _SCORES_AT_A_TIME // clipped.shape[0])
        half_squares = xp.sum(clipped * clipped, axis=1) / 2

        @functools.lru_cache(maxsize=2)
        def block(start: int) -> Array:
            vectors = noisy[start : min(start + size, noisy.shape[0]), :]
            scores = to_host(vectors @ clipped.mT - half_squares)
            logs = (scores - scores.max(axis=1, keepdims=True)) / max(sigma**2, _MIN_VARIANCE)
            # The last column is the boundary between texts, which no vector stands for.
            return np.pad(np.exp(np.maximum(logs, _MIN_LOG_LIKELIHOOD)), ((0, 0), (0, 1)))

        self._block, self._size = block, size

    def __getitem__(self, position: int) -> Array:
        return self._block(position - position % self._size)[position % self._size]


def forward_backward(model: NgramModel, likelihoods: Likelihoods, lengths: Iterable[int]) -> Array:
    """The likeliest token at each position, given all of its text's vectors."""
    each = (marginals(model, likelihoods, text) for text in _positions(lengths))
    return np.array([np.argmax(chances) for text in each for chances in text])


def marginals(model: NgramModel, likelihoods: Likelihoods, text: range) -> Iterator[Array]:
    """For each position of a text, every token's exact probability under the model."""
    past = model.start
    for position, future in zip(text, _futures(model, likelihoods, text), strict=True):
        past = _normalised(model.forward(past) * likelihoods[position][model.tokens])
        yield _normalised(model.by_token(past * future))


def beam_search(
    model: NgramModel,
    language_model: LanguageModel,
    likelihoods: Likelihoods,
    lengths: Iterable[int],
    width: int,
) -> Array:
    """At each position, the token that has the most weight among its text's best readings."""
    guesses = []
    for text in _positions(lengths):
        readings, weights = best_readings(model, language_model, likelihoods, text, width)
        guesses += [np.argmax(np.bincount(column, weights)) for column in readings.T]
    return np.array(guesses)


def best_readings(
    model: NgramModel,
    language_model: LanguageModel,
    likelihoods: Likelihoods,
    text: range,
    width: int,
) -> tuple[Array, Array]:
    """Up to `width` rows of tokens that the text may be, and their probabilities.

    A token's prior is a mixture of the two models', since one knows the language and the other
    the subject. The first token's is the n-grams' alone. A reading is ranked by how well the
    n-grams can also explain the vectors after it, which lets a narrow beam do.
    """
    language_model.start()
    readings, pasts = np.empty((1, 0), dtype=int), [model.start]
    weights, ranks, parents = np.ones(1), np.ones(1), np.zeros(1, dtype=int)
    for position, future in zip(text, _futures(model, likelihoods, text), strict=True):
        states = [model.forward(past) for past in pasts]
        prior = np.stack([model.by_token(state) for state in states])
        ahead = np.stack([model.by_token(state * future) for state in states]) / prior
        if position != text.start:
            theirs = language_model.extend(parents, readings[:, -1])
            prior += _LANGUAGE_MODEL_SHARE * (theirs - prior)
        extended = weights[:, None] * prior * likelihoods[position][:-1]
        parents, tokens = _best(extended * ahead, width)

        readings = np.column_stack([readings[parents], tokens])
        weights = _normalised(extended[parents, tokens])
        ranks = weights * ahead[parents, tokens]
        pasts = [
            _normalised(states[parent] * (model.tokens == token))
            for parent, token in zip(parents, tokens, strict=True)
        ]
    return readings, _normalised(ranks)


def _futures(model: NgramModel, likelihoods: Likelihoods, text: range) -> Iterator[Array]:
    """The backward pass: at each position, how well each state explains the rest of the text.

    It keeps the last position of each segment, and fills in one segment at a time. A text of T
    tokens so needs about 2√T vectors over the states, and not T.
    """

    def fill(segment: range, last: Array) -> list[Array]:
        """The vectors from the position before the segment to its last."""
        found = [last]
        for position in reversed(segment):
            found.append(
                _normalised(model.backward(found[-1] * likelihoods[position][model.tokens]))
            )
        return found[::-1]

    size = max(_MIN_SEGMENT, math.isqrt(len(text)))
    segments = [text[start : start + size] for start in range(0, len(text), size)]
    lasts = [model.end]
    for segment in reversed(segments[1:]):
        lasts.append(fill(segment, lasts[-1])[0])
    for segment in segments:
        yield from fill(segment[1:], lasts.pop())


def _positions(lengths: Iterable[int]) -> Iterator[range]:
    start = 0
    for length in lengths:
        yield range(start, start := start + length)


def _best(scores: Array, count: int) -> tuple[Array, Array]:
    """The rows and columns of the largest scores, without those that are negligible."""
    rows, columns = np.nonzero(scores >= _NEGLIGIBLE * scores.max())
    best = np.argsort(-scores[rows, columns], kind="stable")[:count]
    return rows[best], columns[best]


def _normalised(weights: Array) -> Array:
    return weights / weights.sum()
