"""`PrivacyEncoder` as a trainable module. `refimpl.PrivacyEncoder` is its reference."""

import os
from collections.abc import Mapping
from operator import attrgetter
from typing import Any, Self

import torch
from torch import Tensor, nn

from refimpl import checks, container
from refimpl.dispatch import to_host
from refimpl.encoder.base import EncoderBase
from refimpl.encoder.chunks import map_rows, rows_at_a_time
from refimpl.encoder.config import check_width, posterior_shapes
from refimpl.encoder.initialisation import initial_weights
from refimpl.encoder.network import LAYER_NORM_EPS
from refimpl.encoder.posterior import Mixture
from refimpl.encoder.record import SavedEncoder
from refimpl_torch.backend import BACKEND, usable_device
from refimpl_torch.encoder.post_processor import PostProcessor, require_floats
from refimpl_torch.encoder.posterior import PosteriorMean

MapLocation = str | int | torch.device | Mapping[str, str] | None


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
        self.norm = nn.LayerNorm(hidden_dim, eps=LAYER_NORM_EPS)
        self.linear2 = nn.Linear(hidden_dim, hidden_dim)
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        update: Tensor = self.linear2(nn.functional.gelu(self.norm(self.linear1(input))))
        return input + update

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
        As in `refimpl.PrivacyEncoder`.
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
        self._configure(dim, hidden_dim, n_layers, seed, use_skip, identity_init, vocab_size)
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
        """Map (..., dim) to the same shape and dtype, under autocast too. The mask is ignored."""
        require_floats(input)
        check_width(input.shape, self.dim)
        if torch.is_grad_enabled() or torch.compiler.is_compiling() or BACKEND.tracing():
            return self._encode(input)
        size = rows_at_a_time(self.hidden_dim, accelerated=not input.is_cpu)
        if input.numel() <= size * self.dim:
            return self._encode(input)
        # With no graph to keep, the hidden layers' memory need not grow with the input.
        output: Tensor = map_rows(self._encode, input.reshape(-1, self.dim), size)
        return output.reshape(input.shape)

    def reset_parameters(self) -> None:
        """Initialise every weight again; with a seed, to the same values. On meta, do nothing.

        After `to_empty` call this one: a walk that resets leaf modules, as FSDP's does, gives
        torch's defaults and not the identity.
        """
        config, like = self._architecture(), self.proj_up.weight
        if like.is_meta:
            return

        def rounded(values: Any) -> Any:
            return to_host(torch.from_numpy(values).to(like.dtype))

        with torch.no_grad():
            for name, values in initial_weights(config, self.seed, rounded).items():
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
        device = _target_device(contents.origin, saved.device, map_location)
        with container.reading(contents, contents.kind), torch.device("cpu"):
            encoder = cls(**saved.config).to(getattr(torch, saved.dtype))
            try:
                encoder.load_state_dict({n: torch.tensor(w) for n, w in saved.weights.items()})
            except RuntimeError as error:
                raise ValueError(str(error)) from error
        encoder.trained_for = saved.trained_for
        return encoder.to(device)

    def _encode(self, z: Tensor) -> Tensor:
        z = self.posterior(z) if self.vocab_size else z
        output: Tensor = self.proj_down(self.blocks(self.proj_up(z.to(self.proj_up.weight.dtype))))
        return (z + output if self.use_skip else output).to(z.dtype)


def to_contents(encoder: PrivacyEncoder) -> container.Contents:
    """What the encoder's file holds."""
    state, like = encoder.state_dict(), encoder.proj_up.weight
    if any(weight.is_meta for weight in state.values()):
        raise ValueError("an encoder on the meta device has no weights to save")
    config, weights = dict(encoder.get_config()), {name: to_host(w) for name, w in state.items()}
    dtype = str(like.dtype).removeprefix("torch.")
    return SavedEncoder(config, weights, dtype, str(like.device), encoder.trained_for).contents()


def _target_device(origin: str, saved_on: str, map_location: MapLocation) -> torch.device:
    if isinstance(map_location, Mapping):
        map_location = map_location.get(saved_on)
    try:
        return usable_device(saved_on if map_location is None else map_location)
    except ValueError as error:
        raise ValueError(
            f"cannot load {origin}, saved from {saved_on!r}: {error}; pass map_location='cpu'"
        ) from error
