"""`CodebookNoise` from text to text."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import numpy as np
from array_api_compat import is_array_api_obj

from refimpl.dispatch import Array, to_host
from refimpl.embedding import DEFAULT_EMBEDDER, Embedder, checked_texts
from refimpl.embedding.texts import LONGEST
from refimpl.encoder.codebook_file import Codebook
from refimpl.encoder.codebook_noise import CodebookNoise
from refimpl.encoder.codewords import unit
from refimpl.mechanisms.arguments import floating

Embed = Callable[[list[str]], Array]

_SAME_MODEL = 0.9
"""The least cosine between two embeddings of a text. It leaves room for a quantised copy."""


class TextCodebook(CodebookNoise):
    """A `CodebookNoise` whose codewords are public texts, so that any hosted model accepts them.

    `send` gives a public text for each private one, a call gives that text's vector, and `choose`
    its number. Each is ε-private between any two texts, empty ones too. A long text is read in
    windows, up to its first million characters.

    Parameters
    ----------
    epsilon, size, seed, post_processor, backend
        As in `CodebookNoise`. The post-processor applies to vectors alone.
    embedder
        A sentence-transformers model's name or folder, by default all-MiniLM-L6-v2. Or a function
        from a list of texts to their rows, in which no text affects another's row. A model that a
        codebook's file names is never loaded on that file's word.
    progress
        Show a progress bar while a named model embeds.

    Examples
    --------
    >>> import refimpl
    >>> def embed(texts):
    ...     return [[text.count("card"), text.count("fee")] for text in texts]
    >>> codebook = refimpl.TextCodebook(30.0, embedder=embed).fit(["A new card", "Is there a fee?"])
    >>> codebook.send(["I left my card 4929 1234 at the clinic"])
    ['A new card']
    """

    __module__ = "refimpl"

    def __init__(
        self,
        epsilon: float | None,
        size: int | None = None,
        seed: int | None = None,
        *,
        embedder: str | Embed | None = None,
        progress: bool = False,
        post_processor: Any = None,
        backend: str | None = None,
    ) -> None:
        super().__init__(epsilon, size, seed, post_processor=post_processor, backend=backend)
        if not (embedder is None or isinstance(embedder, str) or callable(embedder)):
            raise TypeError(f"embedder must be a name or a function, not {embedder!r}")
        self.embedder, self.progress = embedder, progress
        self._loaded: tuple[tuple[str, bool], Embed] | None = None
        self._matched: tuple[Embed, Codebook] | None = None

    def fit(self, X_public: Any, y: Any = None, *, embeddings: Array | None = None) -> Self:
        """Pick codewords among these texts. They are sent word for word, so none may be private.

        Pass their `embeddings` if you have them already, from the same embedder.
        """
        self._epsilon()
        texts = checked_texts(X_public, "public text")
        if blank := [place for place, text in enumerate(texts) if not text.strip()]:
            raise ValueError(f"item {blank[0]} of X_public is blank, so it cannot be sent; drop it")
        name = None if callable(self.embedder) else self.embedder or DEFAULT_EMBEDDER
        rows = _embedded(self._model(in_windows=True), texts) if embeddings is None else embeddings
        self._keep(replace(self._built(rows, y, texts), embedder=name, in_windows=True))
        return self

    def send(self, texts: Any) -> list[str] | str:
        """One public text for each of these, in order; for a single string, a single string."""
        public, numbers = self.texts_, to_host(self.choose(texts))
        return public[int(numbers)] if numbers.ndim == 0 else [public[i] for i in numbers.ravel()]

    @property
    def texts_(self) -> tuple[str, ...]:
        """Each codeword's public text, as it is sent."""
        return self._fitted().texts or ()

    @property
    def embedder_(self) -> str | None:
        """The name of the model that the codebook was built with; None if that was a function."""
        return self._fitted().embedder

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_loaded": None, "_matched": None}

    def _keep(self, codebook: Codebook | None) -> None:
        if codebook is not None and codebook.texts is None:
            raise ValueError("this codebook has no texts; open it with refimpl.CodebookNoise.load")
        super()._keep(codebook)

    def _rows(self, input: Any) -> Array:
        """Rows that the caller has embedded pass through."""
        if is_array_api_obj(input) and getattr(input.dtype, "kind", "f") not in "OUT":
            return super()._rows(input)
        texts = checked_texts([input] if isinstance(input, str) else input, allow_empty=True)
        embed = self._matching_model()
        if not texts:
            return np.empty((0, self.codewords_.shape[1]), np.float32)
        # To refuse a text that the embedder fails on would tell it from the others.
        texts = [text[:LONGEST] for text in texts]
        rows = np.nan_to_num(_embedded(embed, texts), nan=0.0, posinf=0.0, neginf=0.0)
        return super()._rows(rows[0] if isinstance(input, str) else rows)

    def _model(self, in_windows: bool) -> Embed:
        if callable(self.embedder):
            return self.embedder
        name = self.embedder or DEFAULT_EMBEDDER
        if self._loaded is None or self._loaded[0] != (name, in_windows):
            record = None if in_windows else name
            embedder = Embedder(name, images=False, progress=self.progress, record=record)
            self._loaded = (name, in_windows), embedder
        return self._loaded[1]

    def _matching_model(self) -> Embed:
        """The client's own embedder, once it has given a public text that text's codeword."""
        codebook = self._fitted()
        named = f"{codebook.embedder or 'a function'!r:.200}"
        # A model sees the private text, and loading one may run code, so the host cannot choose it.
        if self.embedder is None and codebook.embedder != DEFAULT_EMBEDDER:
            raise ValueError(
                f"a file cannot choose the model that reads your text, and this one names {named}; "
                "if you trust it, pass it yourself with --embedder (in Python, embedder=)"
            )
        embed = self._model(codebook.in_windows)
        if self._matched != (embed, codebook):
            found, own = unit(_embedded(embed, [self.texts_[0]])), unit(codebook.codewords[:1])
            if found.shape != own.shape or not np.vdot(found, own) > _SAME_MODEL:
                raise ValueError(f"this embedder does not give the codebook's vectors; use {named}")
            self._matched = embed, codebook
        return embed


def _embedded(embed: Embed, texts: list[str]) -> Array:
    """In float32 always, so that no text decides the output's dtype."""
    rows = to_host(floating("the embedder's output", embed(texts)))
    if rows.ndim != 2 or len(rows) != len(texts):
        raise ValueError(f"the embedder gave shape {rows.shape} for {len(texts)} texts")
    with np.errstate(all="ignore"):
        return rows.astype(np.float32)
