"""The noise layer, the codebook and the encoder as modules.

Their arithmetic is that of `refimpl.algorithms`, and their guards are those of `refimpl.encoder`.
"""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from operator import attrgetter
from typing import Any, Self

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor, nn

import refimpl
from refimpl import checks, container
from refimpl.algorithms import privacy_encoder
from refimpl.algorithms.privacy_encoder import Mixture
from refimpl.container import Contents
from refimpl.dispatch import to_host, uncompiled, under_tracer, use_backend, working_dtype
from refimpl.encoder.codebook_file import KIND, Codebook
from refimpl.encoder.privacy_encoder import EncoderBase, Serialisable
from refimpl.encoder.weights import PrivacyEncoderConfig as PrivacyEncoderConfig
from refimpl.encoder.weights import SavedEncoder, new_weights, posterior_shapes
from refimpl_common import encoding
from refimpl_common.chunks import map_rows
from refimpl_torch.backend import usable_device

MapLocation = str | int | torch.device | Mapping[str, str] | None


class NoiseLayer(nn.Module, refimpl.NoiseLayer):
    """`refimpl.NoiseLayer` as a module. It adds noise in eval mode too.

    Gradients reach the input and the post-processor; those of the input carry no guarantee.

    Parameters
    ----------
    sigma, max_norm, seed
        As in `refimpl.NoiseLayer`.
    post_processor
        A module, such as a `PrivacyEncoder`, that is given the noisy input and the mask.

    Examples
    --------
    >>> import torch, refimpl_torch
    >>> refimpl_torch.NoiseLayer(2.0, max_norm=1.0)(torch.ones(2, 3), torch.tensor([1, 0]))[1]
    tensor([1., 1., 1.])
    """

    __module__ = "refimpl_torch"

    def __init__(
        self,
        sigma: float,
        max_norm: float | None,
        post_processor: nn.Module | None = None,
        seed: int | None = None,
    ) -> None:
        nn.Module.__init__(self)
        refimpl.NoiseLayer.__init__(self, sigma, max_norm, _module(post_processor), seed)

    def forward(self, input: Tensor, noise_mask: Tensor | None = None) -> Tensor:
        """Protect the positions where the mask is true, as `refimpl.NoiseLayer.forward` does."""
        output: Tensor = self._repair(input, *self._noised(input, noise_mask))
        return output

    def extra_repr(self) -> str:
        return f"sigma={self.sigma}, max_norm={self.max_norm}"

    @uncompiled
    def _noised(self, input: Tensor, noise_mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        _require_floats(input)
        if input.is_meta:
            return input.clone(), None
        with use_backend("torch"):  # another would cut the gradient
            return self._protect(input, noise_mask)


class CodebookNoise(nn.Module, refimpl.CodebookNoise):
    """`refimpl.CodebookNoise` as a module. It draws in eval mode too.

    Gradients reach the post-processor, never the input. The state dict holds the codebook, not ε.

    Parameters
    ----------
    epsilon, size, seed
        As in `refimpl.CodebookNoise`.
    post_processor
        A module, such as a `PrivacyEncoder`, that is given the codewords and None for a mask.

    Examples
    --------
    >>> import torch, refimpl_torch
    >>> refimpl_torch.CodebookNoise(30.0).fit(torch.eye(3))(torch.tensor([0.1, 0.9, 0.2]))
    tensor([0., 1., 0.])
    """

    __module__ = "refimpl_torch"

    def __init__(
        self,
        epsilon: float | None,
        size: int | None = None,
        seed: int | None = None,
        *,
        post_processor: nn.Module | None = None,
    ) -> None:
        nn.Module.__init__(self)
        post_processor = _module(post_processor)
        refimpl.CodebookNoise.__init__(self, epsilon, size, seed, post_processor=post_processor)

    def forward(self, input: Tensor) -> Tensor:
        """Replace each vector by a codeword, as `refimpl.CodebookNoise.forward` does."""
        _require_floats(input)
        if input.is_meta:
            return input.new_empty(input.shape)
        output: Tensor = refimpl.CodebookNoise.forward(self, input)
        return output

    def extra_repr(self) -> str:
        return f"epsilon={self.epsilon}, size={self.size}"

    def get_extra_state(self) -> Tensor:
        """Bytes, so that every writer of state dicts takes it, and no cast rounds it."""
        if self._codebook is None:
            return torch.empty(0, dtype=torch.uint8)
        contents = self._codebook.contents()
        sections = np.frombuffer(json.dumps(contents.sections).encode(), np.uint8)
        data = safetensors.numpy.save({**contents.tensors, "sections": sections})
        return torch.frombuffer(bytearray(data), dtype=torch.uint8)

    def set_extra_state(self, state: Any) -> None:
        if not len(state):
            self._keep(None)
            return
        try:
            tensors = safetensors.numpy.load(to_host(state).tobytes())
            sections = json.loads(tensors.pop("sections").tobytes())
        except (safetensors.SafetensorError, KeyError, ValueError) as error:
            raise ValueError(f"the state dict's codebook is damaged ({error!r})") from error
        self._keep(Codebook.of(Contents(KIND, tensors, sections, origin="the state dict")))


class PostProcessor(nn.Module, Serialisable, ABC):
    """Maps noisy vectors to others of the same shape. It keeps their guarantee, and adds none.

    A subclass with arguments returns them from `get_config`, for `serialize` and `deserialize`.

    Examples
    --------
    >>> from refimpl_torch import PostProcessor
    >>> class Halve(PostProcessor):
    ...     def forward(self, input, noise_mask=None):
    ...         return input / 2
    >>> PostProcessor.deserialize(Halve().serialize())
    Halve()
    """

    __module__ = "refimpl_torch"

    @abstractmethod
    def forward(self, input: Tensor, noise_mask: Tensor | None = None) -> Tensor:
        """Keep the shape of `input`. The mask is true where it holds noise, or None if all does."""


class PosteriorMean(PostProcessor):
    """Replaces each noisy vector by the expected embedding of the token under it.

    Its buffers are the fields of a `Mixture`. Nothing in it is trained.
    """

    table: Tensor
    log_prior: Tensor
    sigma: Tensor
    max_norm: Tensor

    def __init__(self, mixture: Mixture) -> None:
        super().__init__()
        for name, value in zip(Mixture._fields, mixture, strict=True):
            self.register_buffer(name, value)

    def forward(self, input: Tensor, noise_mask: Tensor | None = None) -> Tensor:
        if not input.numel():
            return input
        # Half precision cannot tell the large scores of two close tokens apart.
        dtype: torch.dtype = working_dtype(self.table)
        mixture = Mixture(*(getattr(self, name).to(dtype) for name in Mixture._fields))
        rows = input.reshape(-1, input.shape[-1]).to(dtype)
        # A loop over the rows would fix their number in an exported graph.
        where = privacy_encoder if torch.compiler.is_exporting() else encoding
        mean: Tensor = where.posterior_mean(rows, mixture)
        return mean.reshape(input.shape).to(input.dtype)


class ResidualMLPBlock(nn.Module):
    """x + Linear(GELU(LayerNorm(Linear(x)))), which starts as the identity.

    Parameters
    ----------
    hidden_dim
        The width of the input, the output and both linear layers.

    Examples
    --------
    >>> import torch, refimpl_torch
    >>> refimpl_torch.ResidualMLPBlock(2)(torch.ones(2)).tolist()
    [1.0, 1.0]
    """

    __module__ = "refimpl_torch"

    def __init__(self, hidden_dim: int) -> None:
        super().__init__()
        hidden_dim = checks.integer("hidden_dim", hidden_dim, minimum=1)
        self.linear1 = nn.Linear(hidden_dim, hidden_dim)
        self.norm = nn.LayerNorm(hidden_dim, eps=privacy_encoder.LAYER_NORM_EPS)
        self.linear2 = nn.Linear(hidden_dim, hidden_dim)
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        layers = self.linear1, self.norm, nn.functional.gelu, self.linear2
        output: Tensor = privacy_encoder.residual_block(input, *layers)
        return output

    def reset_parameters(self) -> None:
        """Like torch's own layers, this draws from the global generator."""
        self.linear1.reset_parameters()
        self.norm.reset_parameters()
        nn.init.zeros_(self.linear2.weight)
        nn.init.zeros_(self.linear2.bias)


class PrivacyEncoder(PostProcessor, EncoderBase):
    """`refimpl.PrivacyEncoder` as a trainable module. It keeps the noise's guarantee, adding none.

    Parameters
    ----------
    dim, hidden_dim, n_layers, use_skip, identity_init, vocab_size
        As in `refimpl.PrivacyEncoder`. A subclass must pass `vocab_size` on.
    seed
        It chooses the first weights. torch's global generator is neither read nor moved.

    Examples
    --------
    >>> import torch, refimpl_torch
    >>> refimpl_torch.PrivacyEncoder(dim=2, hidden_dim=8)(torch.ones(2)).tolist()
    [1.0, 1.0]
    """

    __module__ = "refimpl_torch"  # `serialize` writes this name, so it must outlast a move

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
    ) -> None:
        super().__init__()
        config = dim, hidden_dim, n_layers, use_skip, identity_init
        self._configure(*config, seed=seed, vocab_size=vocab_size)
        device = torch.empty(0).device
        with torch.device("meta"):  # elsewhere the layers would draw from the global generator
            if shapes := posterior_shapes(self._architecture()):
                self.posterior = PosteriorMean(Mixture(*map(torch.empty, shapes.values())))
            self.proj_up = nn.Linear(dim, hidden_dim)
            self.blocks = nn.Sequential(*(ResidualMLPBlock(hidden_dim) for _ in range(n_layers)))
            self.proj_down = nn.Linear(hidden_dim, dim)
        self.to_empty(device=device)
        PrivacyEncoder.reset_parameters(self)  # a subclass's own layers do not exist yet

    def forward(self, input: Tensor, noise_mask: Tensor | None = None) -> Tensor:
        """Map (..., dim) to the same shape and dtype, under autocast too. The mask is ignored.

        Without gradients a long input goes in pieces, so a layer's hooks fire for each piece.
        """
        _require_floats(input)
        self._check_width(input.shape)
        if torch.is_grad_enabled() or torch.compiler.is_compiling() or under_tracer(input):
            return self._encode(input)
        size = encoding.network_block_rows(self.hidden_dim, input)
        if input.numel() <= size * self.dim:
            return self._encode(input)
        output: Tensor = map_rows(self._encode, input.reshape(-1, self.dim), size)
        return output.reshape(input.shape)

    def reset_parameters(self) -> None:
        """Initialise every weight again; with a seed, to the same values. On meta, do nothing."""
        config, like = self._architecture(), self.proj_up.weight
        if like.is_meta:
            return

        def rounded(values: Any) -> Any:
            return to_host(torch.from_numpy(values).to(like.dtype))

        with torch.no_grad():
            for name, values in new_weights(config, self.seed, rounded).items():
                attrgetter(name)(self).copy_(torch.from_numpy(values))
        self.trained_for = None

    def save_pretrained(self, path: str | os.PathLike[str]) -> None:
        """Write one file with the config and the weights, which opens on every backend."""
        container.write(path, to_contents(self))

    @classmethod
    def from_pretrained(
        cls, path: str | os.PathLike[str], map_location: MapLocation = None
    ) -> Self:
        """Open a saved encoder in its dtype, on its device unless `map_location` names another."""
        contents = container.read(path)
        saved = SavedEncoder.of(contents)
        if isinstance(map_location, Mapping):
            map_location = map_location.get(saved.device)
        try:
            device = usable_device(saved.device if map_location is None else map_location)
        except ValueError as error:
            raise ValueError(f"cannot load {path}: {error}; pass map_location='cpu'") from error
        with container.reading(contents, contents.kind), torch.device("cpu"):
            encoder = cls(**saved.config).to(getattr(torch, saved.dtype))
            try:
                encoder.load_state_dict({n: torch.tensor(w) for n, w in saved.weights.items()})
            except RuntimeError as error:
                raise ValueError(str(error)) from error
        encoder.trained_for = saved.trained_for
        return encoder.to(device)

    def _encode(self, z: Tensor) -> Tensor:
        def proj_up(m: Tensor) -> Any:  # the skip keeps the input's precision
            return self.proj_up(m.to(self.proj_up.weight.dtype))

        m = self.posterior(z) if self.vocab_size else z
        y: Tensor = privacy_encoder.forward(m, proj_up, self.blocks, self.proj_down, self.use_skip)
        return y.to(z.dtype)


def to_contents(encoder: PrivacyEncoder) -> Contents:
    """What the encoder's file holds."""
    state, like = encoder.state_dict(), encoder.proj_up.weight
    if any(weight.is_meta for weight in state.values()):
        raise ValueError("an encoder on the meta device has no weights to save")
    config, weights = dict(encoder.get_config()), {name: to_host(w) for name, w in state.items()}
    dtype = str(like.dtype).removeprefix("torch.")
    return SavedEncoder(config, weights, dtype, str(like.device), encoder.trained_for).contents()


def _require_floats(input: object) -> None:
    if not isinstance(input, Tensor) or not input.is_floating_point():
        found = input.dtype if isinstance(input, Tensor) else type(input).__name__
        raise TypeError(f"the input must be a tensor of floats, not {found}")


def _module(post_processor: nn.Module | None) -> nn.Module | None:
    if post_processor is not None and not isinstance(post_processor, nn.Module):
        raise TypeError(f"post_processor must be an nn.Module, not {post_processor!r}")
    return post_processor
