"""`CodebookNoise` on any array type: the settings, key and guards round `algorithms.codebook`."""

import math
import os
from typing import Any, Self, TypeVar

import numpy as np
from array_api_compat import array_namespace

from refimpl import checks, container, limits
from refimpl.algorithms import codebook as response
from refimpl.algorithms.codebook import Shares as Shares
from refimpl.dispatch import (
    Array,
    computing,
    constant,
    detach,
    give_back,
    hand_over,
    keep_layout,
    known_backend,
    one_draw,
    to_host,
    uncompiled,
    under_tracer,
    unsplit,
    with_float64,
    working_dtype,
)
from refimpl.dispatch.uploads import Uploads, into_trace, without_mesh
from refimpl.encoder.codebook_file import Codebook, codeword_numbers
from refimpl.encoder.codewords import build
from refimpl.encoder.noise_layer import checked_post_processor, post_process
from refimpl.inputs.labels import on_host, plain
from refimpl.mechanisms.arguments import floating, require_finite
from refimpl.mechanisms.keys import NoiseKey, in_each_run, next_generator, require_eager
from refimpl_common.encoding import choose_codewords, surely_finite


class CodebookNoise:
    """Replaces each row by one of M public codewords, which is ε-private between any two rows.

    Each of the row's k nearest codewords is e^ε times as likely as each other one. There is no δ,
    and no bound on the rows is needed. The codebook, ε, and the input's shape, dtype and device are
    public. Each row is a release: n rows of one person, or one row sent n times, cost n·ε.

    Parameters
    ----------
    epsilon
        The ε of one row. It is never read from a file: a loaded codebook has None, and sends
        nothing until you assign one.
    size
        The most codewords that `fit` picks; with labels, at least the number of classes. By
        default ε and the public rows decide.
    seed
        An integer repeats the draws, in each copy too. Whoever knows or guesses it can tell which
        outputs are truthful. It is not saved, and does not affect the codebook.
    post_processor
        A callable, such as a `PrivacyEncoder`, that is given the codewords and None for a mask.
        It is not saved.
    backend
        "numpy", "torch" or "jax". By default the type of the input decides.

    Examples
    --------
    >>> import numpy as np, refimpl
    >>> noise = refimpl.CodebookNoise(epsilon=30.0).fit(np.eye(3))
    >>> noise(np.array([[0.1, 0.9, 0.2]]))
    array([[0., 1., 0.]])
    >>> noise.epsilon = 1.0
    >>> round(noise.near_probability, 2)
    0.58
    """

    __module__ = "refimpl"

    def __init__(
        self,
        epsilon: float | None,
        size: int | None = None,
        seed: int | None = None,
        *,
        post_processor: Any = None,
        backend: str | None = None,
    ) -> None:
        self.epsilon = None if epsilon is None else checks.positive("epsilon", epsilon)
        self.size = _checked_size(size)
        self.post_processor = checked_post_processor(post_processor)
        self.backend = known_backend(backend)
        self.seed = seed
        self._keep(None)

    def fit(self, X_public: Array, y: Any = None) -> Self:
        """Pick the codewords. They reveal these rows, so none may be private.

        Without labels the codewords are the centres of clusters, and the nearest is the one with
        the highest cosine. With a label for each row there is one codeword a class, and the
        nearest is the one that a classifier of the public rows predicts. Clustering takes a sample
        of 32,768 rows, if there are more.
        """
        self._keep(self._built(X_public, y, None))
        return self

    def forward(self, input: Array) -> Array:
        """Replace each vector of (..., width) by a codeword, in the same type, dtype and device.

        The output has no derivative with respect to the input. Under `jit` or `vmap` each run and
        element gets its own draw, and a row that is not finite, which cannot be refused, gives NaN.
        """
        sent, refused = self._release(input)
        if self.post_processor is not None:
            sent = post_process(self.post_processor, sent, None)
        return sent if refused is None else array_namespace(sent).where(refused, math.nan, sent)

    def __call__(self, input: Array) -> Array:
        return self.forward(input)

    @uncompiled
    def choose(self, input: Array) -> Array:
        """As a call does, but return each codeword's number. It costs ε too, and is not traced."""
        require_eager()
        odds, x = self._odds(), self._rows(input)
        with without_mesh(x):
            return array_namespace(x).reshape(self._choose(unsplit(x), odds), x.shape[:-1])

    def estimate_shares(
        self, received: Any, epsilon: float, *, classes: Any = None, confidence: float = 0.95
    ) -> Shares:
        """Estimate, without bias, each codeword's or class's share of the clients' inputs.

        Parameters
        ----------
        received
            What the clients sent: the codewords' numbers, their vectors or their texts.
        epsilon
            The ε that all of these clients used. Any other gives biased estimates.
        classes
            A class for each codeword, such as a model's prediction for it. By default they are
            the codebook's classes, and without labels each codeword stands alone.
        confidence
            The probability that any one interval holds its share.
        """
        codebook = self._fitted()
        odds = codebook.odds(checks.positive("epsilon", epsilon))
        confidence = checks.probability("confidence", confidence)
        if classes is not None:
            classes = checked_labels("classes", classes, odds.size, "codeword")
        else:
            classes = np.arange(odds.size) if codebook.classes is None else codebook.classes
        return response.estimate(codeword_numbers(received, codebook), classes, odds, confidence)

    @property
    def seed(self) -> int | None:
        """Assigning one, or None, starts the draws afresh."""
        return self._seed

    @seed.setter
    def seed(self, seed: int | None) -> None:
        self._key, self._seed = NoiseKey(seed), seed

    @property
    def codewords_(self) -> Array:
        """The M codewords, as a read-only NumPy matrix."""
        return self._fitted().codewords

    @property
    def classes_(self) -> Array | None:
        """Each codeword's class, or None if `fit` had no labels."""
        return self._fitted().classes

    @property
    def built_for_(self) -> float:
        """The ε at which `fit` chose the size. A client's own ε need not match it."""
        return self._fitted().built_for

    @property
    def n_nearest(self) -> int:
        """k, which follows from the present ε and the codebook."""
        return self._odds().k

    @property
    def near_probability(self) -> float:
        """The chance, at the present ε, that the output is one of the k nearest codewords."""
        odds = self._odds()
        return odds.k * odds.near / odds.total

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the codebook, which is all public, to one file that opens on every backend."""
        container.write(path, self._fitted().contents())

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], epsilon: float | None = None, **arguments: Any
    ) -> Self:
        """Open a saved codebook, to send at your own ε. Other arguments are the constructor's."""
        return with_codebook(cls(epsilon, **arguments), Codebook.of(container.read(path)))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(epsilon={self.epsilon}, size={self.size})"

    def _keep(self, codebook: Codebook | None) -> None:
        self._codebook, self._uploads = codebook, Uploads()

    def _fitted(self) -> Codebook:
        if self._codebook is None:
            from sklearn.exceptions import NotFittedError

            raise NotFittedError("there is no codebook yet; call fit on public rows, or load one")
        return self._codebook

    def _epsilon(self) -> float:
        """It is checked at each use, since it can be assigned."""
        if self.epsilon is None:
            raise ValueError("epsilon is not set, and never comes from a file; assign your own")
        return checks.positive("epsilon", self.epsilon)

    def _odds(self) -> response.Odds:
        return self._fitted().odds(self._epsilon())

    def _built(self, X_public: Array, y: Any, texts: list[str] | None) -> Codebook:
        epsilon, size = self._epsilon(), _checked_size(self.size)
        x = to_host(_vectors("X_public", X_public))
        if x.ndim != 2 or 0 in x.shape:
            raise ValueError(f"X_public must be a matrix of rows, but its shape is {x.shape}")
        limits.check_width("X_public", x.shape[1])
        require_finite("X_public", x)
        if texts is not None and len(texts) != len(x):
            raise ValueError(f"there are {len(texts)} texts, but {len(x)} public rows")
        labels = None if y is None else checked_labels("y", y, len(x), "public row")
        return build(x.astype(working_dtype(x), copy=False), labels, texts, epsilon, size)

    def _rows(self, input: Any) -> Array:
        x, width = _vectors("input", input), self._fitted().codewords.shape[1]
        if tuple(x.shape[-1:]) != (width,):
            raise ValueError(f"the codewords have width {width}, but the input is {tuple(x.shape)}")
        if not surely_finite(x):
            require_finite("input", x)
        return detach(x)

    @uncompiled
    def _release(self, input: Any) -> tuple[Array, Array | None]:
        """The codewords and, under a tracer, which rows would have been refused."""
        odds = self._odds()
        x = into_trace(self._rows(input))
        xp = array_namespace(x)

        def replace(vectors: Array) -> Array:
            numbers = self._choose(vectors, odds)
            table = self._uploaded("codewords", vectors, vectors.dtype)
            return xp.reshape(xp.take(table, numbers, axis=0), vectors.shape)

        if under_tracer(x):
            return keep_layout(replace, x), ~xp.all(xp.isfinite(x), axis=-1, keepdims=True)
        with with_float64(x):
            return keep_layout(replace, x), None

    def _choose(self, x: Array, odds: response.Odds) -> Array:
        """One number for each vector, as a flat array of the type of `x`."""
        count, integer = math.prod(x.shape[:-1]), _index_dtype(x)
        rows = array_namespace(x).reshape(x, (count, x.shape[-1]))
        if count == 0:
            return constant(np.empty(0), rows, integer)
        if under_tracer(rows):
            return self._respond(rows, self._traced_draws(rows, odds), odds)
        draws = one_draw(response.draw(odds, (count,), next_generator(self._key)), like=x)
        with computing(x, self.backend) as backend:
            handed = hand_over(rows, backend)
            numbers = self._respond(handed, constant(draws, handed, _index_dtype(handed)), odds)
            return give_back(numbers, rows, integer)

    def _respond(self, rows: Array, draws: Array, odds: response.Odds) -> Array:
        scorer = self._uploaded("scorer", rows, working_dtype(rows))
        return choose_codewords(rows, scorer, draws, odds)

    def _traced_draws(self, rows: Array, odds: response.Odds) -> Array:
        def draw_like(marker: Array, _: Any, key: NoiseKey) -> Array:
            return constant(response.draw(odds, tuple(marker.shape), next_generator(key)), marker)

        # Its values are not read. It shows the transforms how the rows are mapped and replicated.
        xp = array_namespace(rows)
        marker = xp.astype(xp.isfinite(rows[:, 0]), xp.int32)
        (draws,) = in_each_run(draw_like, [marker], 0.0, self._key, self._settings)
        return xp.astype(draws, _index_dtype(rows))

    def _settings(self) -> dict[str, Any]:
        return {"epsilon": self.epsilon, "codebook": self._codebook}

    def _uploaded(self, name: str, like: Array, dtype: Any) -> Array:
        """A matrix of the codebook beside `like`."""
        values = getattr(self._fitted(), name)
        return self._uploads.beside(like, name, lambda: constant(values, like, dtype))


Noise = TypeVar("Noise", bound=CodebookNoise)


def with_codebook(noise: Noise, codebook: Codebook) -> Noise:
    noise._keep(codebook)
    return noise


def _index_dtype(like: Array) -> Any:
    return array_namespace(like).__array_namespace_info__().default_dtypes()["indexing"]


def _checked_size(size: int | None) -> int | None:
    return None if size is None else checks.integer("size", size, minimum=2)


def _vectors(name: str, values: Any) -> Array:
    first = values[0] if isinstance(values, list | tuple) and values else values
    if isinstance(first, str):
        raise TypeError(f"{name} must hold embeddings; for texts, use refimpl.TextCodebook")
    return floating(name, values)


def checked_labels(name: str, values: Any, count: int, each: str) -> Array:
    if (vector := on_host(values)).shape != (count,):
        raise ValueError(f"{name} must hold one label for each {each}, {count} in all")
    return plain(name, vector)
