"""`PrivacyEncoder` as a trainable module. `refimpl.PrivacyEncoder` is its oracle."""

import os
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from refimpl import checks, container
from refimpl.dispatch import to_host
from refimpl.encoder.chunks import map_rows, rows_at_a_time
from refimpl.encoder.config import PrivacyEncoderConfig, check_width, config_of
from refimpl.encoder.initialisation import initial_weights
from refimpl.encoder.network import LAYER_NORM_EPS
from refimpl.encoder.record import SavedEncoder, TrainedFor
from refimpl_torch.backend import BACKEND, usable_device
from refimpl_torch.encoder.post_processor import PostProcessor, require_floats

MapLocation = str | int | torch.device | Mapping[str, str] | None


class ResidualMLPBlock(nn.Module):
    """x + Linear(GELU(LayerNorm(Linear(x)))), which starts as the identity."""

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


class PrivacyEncoder(PostProcessor):
    """A residual MLP on each vector, to repair what a `NoiseLayer`'s noise has ruined.

    It is post-processing: it keeps the noise's guarantee, and adds none.

    Parameters
    ----------
    dim, hidden_dim, n_layers
        The width of the vectors, that of the blocks, and the number of blocks.
    seed
        For the first weights alone. torch's global generator is neither read nor moved.
    use_skip
        Return z + MLP(z), not MLP(z).
    identity_init
        Start as the identity. Without the skip, that needs `hidden_dim >= dim`.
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
    ) -> None:
        super().__init__()
        self.dim, self.hidden_dim, self.n_layers = dim, hidden_dim, n_layers
        self.use_skip, self.identity_init = use_skip, identity_init
        self.seed = None if seed is None else checks.integer("seed", seed, minimum=0)
        self._trained_for: TrainedFor | None = None
        config_of(self)
        device = torch.empty(0).device
        with torch.device("meta"):  # elsewhere the layers would draw from the global generator
            self.proj_up = nn.Linear(dim, hidden_dim)
            self.blocks = nn.Sequential(*(ResidualMLPBlock(hidden_dim) for _ in range(n_layers)))
            self.proj_down = nn.Linear(hidden_dim, dim)
        self.to_empty(device=device)
        PrivacyEncoder.reset_parameters(self)  # a subclass's own layers do not exist yet

    def forward(self, input: Tensor, noise_mask: Tensor | None = None) -> Tensor:
        """(..., dim) to the same shape and dtype, under autocast too. The mask is ignored."""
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

    def get_config(self) -> PrivacyEncoderConfig:
        return config_of(self)

    def reset_parameters(self) -> None:
        """Initialise every weight again; with a seed, to the same values. Nothing on meta.

        After `to_empty` call this one: a walk that resets leaf modules, as FSDP's does, gives
        torch's defaults and not the identity.
        """
        config, like = config_of(self), self.proj_up.weight
        if like.is_meta:
            return

        def rounded(values: Any) -> Any:
            return to_host(torch.from_numpy(values).to(like.dtype))

        with torch.no_grad():
            for name, values in initial_weights(config, self.seed, rounded).items():
                self.get_parameter(name).copy_(torch.from_numpy(values))
        self._trained_for = None

    def save_pretrained(self, path: str | os.PathLike[str]) -> None:
        """One file with the config and the weights, which opens on every backend."""
        container.write(path, self._contents())

    @classmethod
    def from_pretrained(
        cls, path: str | os.PathLike[str], map_location: MapLocation = None
    ) -> Self:
        """In the dtype that was saved, and on that device unless `map_location` names another."""
        return cls._from_contents(container.read(path), map_location)

    def _encode(self, z: Tensor) -> Tensor:
        output: Tensor = self.proj_down(self.blocks(self.proj_up(z.to(self.proj_up.weight.dtype))))
        return (z + output if self.use_skip else output).to(z.dtype)

    def _contents(self) -> container.Contents:
        state, like = self.state_dict(), self.proj_up.weight
        if any(weight.is_meta for weight in state.values()):
            raise ValueError("an encoder on the meta device has no weights to save")
        weights = {name: to_host(weight) for name, weight in state.items()}
        placement = str(like.dtype).removeprefix("torch."), str(like.device)
        return SavedEncoder(
            dict(self.get_config()), weights, *placement, self._trained_for
        ).contents()

    @classmethod
    def _from_contents(cls, contents: container.Contents, map_location: MapLocation) -> Self:
        saved = SavedEncoder.of(contents)
        device = _target_device(contents.origin, saved.device, map_location)
        with container.reading(contents, contents.kind):
            with torch.device("cpu"):
                encoder = cls(**saved.config).to(getattr(torch, saved.dtype))
            weights = {name: torch.tensor(w, device="cpu") for name, w in saved.weights.items()}
            try:
                encoder.load_state_dict(weights)
            except RuntimeError as error:
                raise ValueError(str(error)) from error
        encoder._trained_for = saved.trained_for
        return encoder.to(device)


def _target_device(origin: str, saved_on: str, map_location: MapLocation) -> torch.device:
    if isinstance(map_location, Mapping):
        map_location = map_location.get(saved_on)
    try:
        return usable_device(saved_on if map_location is None else map_location)
    except ValueError as error:
        raise ValueError(
            f"cannot load {origin}, saved from {saved_on!r}: {error}; pass map_location='cpu'"
        ) from error
