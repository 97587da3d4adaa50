"""What the audit's measurements share: the texts, the random numbers and the two scores.

Attackers and classifiers learn from the public texts, and are scored on the others.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from refimpl import RemovableClassifier
from refimpl.dispatch import Array, to_host
from refimpl.encoder.bags import bags_of, commonest, share_found
from refimpl_torch.text.frozen_model import FrozenModel
from refimpl_torch.text.vocabulary import Tokens

HEAD_L2_REG = 1e-5
_KNOWN_TOKENS = 8192  # a trained attacker can name only this many of the commonest

Head = Callable[[Tensor], Tensor]


class Corpus(NamedTuple):
    texts: Sequence[Tokens]
    labels: Array  # the index of each text's class, or None

    def private_ids(self) -> list[Array]:
        return [to_host(text.ids[text.private]) for text in self.texts]


class Auditor:
    def __init__(
        self,
        model: FrozenModel,
        public: Corpus,
        test: Corpus,
        delta: float,
        steps: int,
        seed: int | None,
    ) -> None:
        self.model, self.public, self.test = model, public, test
        self.delta, self.steps = delta, steps
        self._entropy = np.random.SeedSequence(seed).entropy
        self._texts = test.private_ids()
        self.lengths = [len(text) for text in self._texts]
        self.counts = model.vocabulary.counts(public.texts)
        if not self.counts.any() or not any(self.lengths):
            raise ValueError("the texts hold no tokens to audit")
        seen = min(_KNOWN_TOKENS, np.sum(self.counts > 0))
        self.known = np.argsort(-self.counts, kind="stable")[:seen]
        self.public_bags = bags_of(public.private_ids(), len(self.counts))
        self._commonest = commonest(self.public_bags)
        self.text_length = math.ceil(np.median(self.lengths))
        self.clean = model.predict(test.texts)

    def rng(self, mechanism: str, setting: float) -> np.random.Generator:
        """A stream for one result, which so does not depend on what else is audited."""
        key = tuple(f"{mechanism} {setting!r}".encode())
        return np.random.default_rng(np.random.SeedSequence(self._entropy, spawn_key=key))

    def found(self, rankings: Iterable[Array]) -> float:
        """The share of distinct tokens that an attacker finds, from its ranking for each text."""
        return share_found(self._texts, rankings, self._commonest)

    @property
    def measure(self) -> str:
        """What `utility` gives."""
        if self.model.task == "causal":
            return "next tokens kept"
        return "cosine to the clean embedding" if self.test.labels is None else "accuracy"

    def utility(self, outputs: Tensor, head: Head | None = None) -> float:
        """With labels, this is a head's accuracy: by default one trained on clean embeddings."""
        if self.model.task == "causal":
            return float((outputs == self.clean).double().mean())
        if self.test.labels is None:
            return float(nn.functional.cosine_similarity(outputs, self.clean).mean())
        guesses = (head or self._clean_head)(outputs).argmax(1)
        return float(np.mean(to_host(guesses) == self.test.labels))

    @cached_property
    def public_embeddings(self) -> Tensor:
        return self.model.predict(self.public.texts)

    @cached_property
    def _clean_head(self) -> Head:
        """Softmax regression, solved to its optimum."""
        head = RemovableClassifier(l2_reg=HEAD_L2_REG, random_state=0)
        return head.fit(self.public_embeddings, self.public.labels).predict_proba
