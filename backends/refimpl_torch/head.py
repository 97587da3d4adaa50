"""A trained classifier as a torch module."""

import torch
from torch import Tensor, nn

from refimpl.dispatch import Array, to_host


class UnitRowLinear(nn.Linear):
    """`nn.Linear` on rows scaled to unit norm."""

    def forward(self, input: Tensor) -> Tensor:
        x = input.to(torch.promote_types(input.dtype, torch.float32))
        tiny = torch.finfo(x.dtype).smallest_normal
        x = x / x.detach().abs().amax(dim=-1, keepdim=True).clamp(min=tiny)  # squares stay finite
        return super().forward(nn.functional.normalize(x, dim=-1).to(self.weight.dtype))


def as_module(coef: Array, intercept: Array, unit_rows: bool) -> nn.Linear:
    # Built on the meta device, so that the global random state is not drawn from.
    kind = UnitRowLinear if unit_rows else nn.Linear
    module = kind(coef.shape[1], coef.shape[0], device="meta")
    module.weight, module.bias = (
        nn.Parameter(a.clone() if isinstance(a, Tensor) else torch.tensor(to_host(a)))
        for a in (coef, intercept)
    )
    return module.eval()
