"""`PrivacyEncoder` on any array type: the reference for the torch module of the same name."""

import os
from collections.abc import Mapping
from typing import Any, Self, TypeVar

import numpy as np
from array_api_compat import array_namespace, device, is_array_api_obj

from refimpl import container
from refimpl.dispatch import (
    Array,
    Backend,
    backend_of,
    choose_backend,
    constant,
    give_back,
    hand_over,
    load_backend,
    to_host,
    working_dtype,
)
from refimpl.encoder.base import EncoderBase
from refimpl.encoder.config import check_weights, check_width, posterior_shapes, weight_shapes
from refimpl.encoder.folding import folded
from refimpl.encoder.initialisation import initial_weights
from refimpl.encoder.network import Network, encode_rows
from refimpl.encoder.posterior import Mixture, posterior_mean
from refimpl.encoder.record import SavedEncoder
from refimpl.mechanisms.arrays import floating


class PrivacyEncoder(EncoderBase):
    """A residual MLP on each vector, which repairs some of the damage from a `NoiseLayer`.

    It is post-processing: it keeps the noise's guarantee, and adds none.

    Parameters
    ----------
    dim, hidden_dim, n_layers
        The width of the vectors, that of the blocks, and the number of blocks.
    seed
        It chooses the first weights, which are the same here and in torch.
    use_skip
        For an input z, return z + MLP(z) and not MLP(z).
    identity_init
        Start as the identity. Without the skip, that needs `hidden_dim >= dim`.
    vocab_size
        If not 0, z is first replaced by its posterior mean over a table of this many token
        embeddings. `train_encoder` fills the table; until then z passes unchanged.
    backend
        "numpy", "torch" or "jax". By default the type of the input decides.

    Examples
    --------
    >>> import numpy as np, refimpl
    >>> refimpl.PrivacyEncoder(dim=3, hidden_dim=8)(np.arange(1.0, 4.0))  # at first, the identity
    array([1., 2., 3.])
    """

    __module__ = "refimpl"  # `serialize` writes this name, so it must outlast a move of the file

    def __init__(
        self,
        dim: int,
        hidden_dim: int,
        n_layers: int = 4,
        seed: int | None = None,
        use_skip: bool = True,
        identity_init: bool = True,
        *,
        vocab_size: int = 0,
        backend: str | None = None,
    ) -> None:
        self._configure(dim, hidden_dim, n_layers, seed, use_skip, identity_init, vocab_size)
        self.backend = None if backend is None else load_backend(backend).name
        self.reset_parameters()

    def forward(self, input: Array, noise_mask: Array | None = None) -> Array:
        """Map (..., dim) to the same shape, type, dtype and device. The mask is ignored.

        It computes in float32, or float64 for such input, and can be traced by `jax.jit`.
        """
        x = floating("input", input)
        check_width(x.shape, self.dim)
        if 0 in x.shape:
            return array_namespace(x).zeros_like(x)
        return backend_of(x).placement.map_vectors(self._encode, x, keep_layout=True)

    def __call__(self, input: Array, noise_mask: Array | None = None) -> Array:
        return self.forward(input, noise_mask)

    def reset_parameters(self) -> None:
        """Initialise every weight again; with a seed, to the same values."""
        config = self._architecture()
        self._set_weights(initial_weights(config, self.seed, lambda w: w.astype(np.float32)))
        self.trained_for = None

    def state_dict(self) -> dict[str, Array]:
        """NumPy copies of the weights, under the torch module's names."""
        return {name: weight.copy() for name, weight in self._weights.items()}

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        """Copy weights of any array type. If one does not fit, nothing changes."""
        weights = {
            name: np.array(to_host(weight) if is_array_api_obj(weight) else weight)
            for name, weight in state.items()
        }
        check_weights(weights, weight_shapes(self._architecture()))
        self._set_weights(weights)

    def save_pretrained(self, path: str | os.PathLike[str]) -> None:
        """Write one file with the config and the weights, which opens on every backend."""
        dtype = np.result_type(*{weight.dtype for weight in self._weights.values()}).name
        saved = SavedEncoder(dict(self.get_config()), self._weights, dtype, "cpu", self.trained_for)
        container.write(path, saved.contents())

    @classmethod
    def from_pretrained(
        cls, path: str | os.PathLike[str], map_location: Any = None, *, backend: str | None = None
    ) -> Self:
        """Open a saved encoder. `map_location` is ignored: the weights follow each input."""
        return encoder_from(cls, container.read(path), backend)

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value}" for name, value in self.get_config().items())
        return f"{type(self).__name__}({arguments})"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_uploads": {}}

    def _set_weights(self, weights: dict[str, Array]) -> None:
        self._weights = weights
        self._uploads: dict[tuple[str, Any, str], tuple[Mixture | None, Network]] = {}

    def _encode(self, x: Array) -> Array:
        xp, backend = array_namespace(x), choose_backend(x, self.backend)
        with backend.full_precision(), backend_of(x).full_precision():
            rows = hand_over(xp.reshape(x, (-1, self.dim)), backend)
            mixture, network = self._uploaded(rows, backend)
            if mixture is not None:
                rows = array_namespace(rows).astype(rows, mixture.table.dtype, copy=False)
                rows = posterior_mean(rows, mixture)
            encoded = encode_rows(rows, network, bool(self.use_skip))
            return xp.reshape(give_back(encoded, like=x), x.shape)

    def _uploaded(self, rows: Array, backend: Backend) -> tuple[Mixture | None, Network]:
        """The weights on the device of `rows`. They are cached there, except under a tracer."""
        dtype = working_dtype(rows)

        def upload() -> tuple[Mixture | None, Network]:
            weights = {name: constant(w, rows, dtype) for name, w in self._weights.items()}
            parts = [weights[name] for name in posterior_shapes(self._architecture())]
            return Mixture(*parts) if parts else None, Network.of(weights, self.n_layers)

        # torch cannot keep a table that was cached in inference mode for a backward pass.
        if backend.tracing() or (self.vocab_size and getattr(rows, "requires_grad", False)):
            return upload()
        if (key := (backend.name, device(rows), str(dtype))) not in self._uploads:
            mixture, network = upload()
            self._uploads[key] = mixture, folded(network) if backend.kernels else network
        return self._uploads[key]


Encoder = TypeVar("Encoder", bound=PrivacyEncoder)


def encoder_from(cls: type[Encoder], contents: container.Contents, backend: str | None) -> Encoder:
    saved = SavedEncoder.of(contents)
    with container.reading(contents, contents.kind):
        encoder = cls(**saved.config)
        encoder.load_state_dict(saved.weights)
    encoder.backend = None if backend is None else load_backend(backend).name
    encoder.trained_for = saved.trained_for
    return encoder
