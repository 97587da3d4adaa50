"""The posterior mean as a module. The arithmetic is the reference's."""

import torch
from torch import Tensor

from refimpl.dispatch import working_dtype
from refimpl.encoder.posterior import Mixture, posterior_mean
from refimpl_torch.encoder.post_processor import PostProcessor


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
        mean: Tensor = posterior_mean(rows, mixture, at_once=torch.compiler.is_exporting())
        return mean.reshape(input.shape).to(input.dtype)
