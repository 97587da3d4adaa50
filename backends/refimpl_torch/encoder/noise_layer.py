"""`NoiseLayer` as a module. The mechanism and its guarantee are the reference's."""

import torch
from torch import Tensor, nn

from refimpl.encoder.local_noise import LocalNoise, check_mask_shape, select
from refimpl_torch.backend import BACKEND
from refimpl_torch.encoder.post_processor import require_floats


class NoiseLayer(nn.Module, LocalNoise):
    """Clips vectors to `max_norm`, adds N(0, σ²I), and applies a post-processor; in eval mode too.

    It takes the arguments of `refimpl.NoiseLayer`, and has its sensitivity, 2·max_norm a position.
    The shape, the mask, the unmasked positions and the arguments are public. Gradients reach the
    input and the post-processor; those of the input carry no guarantee.
    """

    __module__ = "refimpl_torch"

    def __init__(
        self,
        sigma: float,
        max_norm: float | None,
        post_processor: nn.Module | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        if post_processor is not None and not isinstance(post_processor, nn.Module):
            raise TypeError(
                "post_processor must be an nn.Module, such as refimpl_torch.PrivacyEncoder, "
                f"not {post_processor!r}"
            )
        self._configure(sigma, max_norm, seed)
        self.post_processor = post_processor

    def forward(self, input: Tensor, noise_mask: Tensor | None = None) -> Tensor:
        """Protect the positions where the mask is true, by default all; keep the rest bit for bit.

        The mask has the input's shape without its last axis.
        """
        # Compiled code would hold one draw, and reuse it.
        perturb = self._noised
        if torch.compiler.is_compiling():
            perturb = torch.compiler.disable(perturb)
        noised, mask = perturb(input, noise_mask)
        output: Tensor = select(mask, self._post_process(noised, mask).to(input.dtype), input)
        return output

    def extra_repr(self) -> str:
        return f"sigma={self.sigma}, max_norm={self.max_norm}"

    def _noised(self, input: Tensor, noise_mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        require_floats(input)
        if not input.is_meta:
            return self._perturb(input, noise_mask, BACKEND)
        if noise_mask is not None:
            check_mask_shape(tuple(noise_mask.shape), tuple(input.shape))
        return input.clone(), None
