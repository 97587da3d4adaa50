"""A trained classifier as a torch module, which `torch.jit.script` and `torch.export` take."""

import torch
from torch import Tensor, nn

from refimpl.dispatch import Array, to_host


class UnitRowLinear(nn.Linear):
    """`nn.Linear` on rows scaled to unit norm."""

    def forward(self, input: Tensor) -> Tensor:
        # TorchScript has neither `torch.finfo` nor `super()`.
        is_wide = input.dtype == torch.float64
        x = input if is_wide else input.float()
        tiny = 2.0**-1022 if is_wide else 2.0**-126  # the smallest normal number
        x = x / x.detach().abs().amax(dim=-1, keepdim=True).clamp(min=tiny)  # squares stay finite
        x = nn.functional.normalize(x, dim=-1, eps=tiny).to(self.weight.dtype)
        return nn.functional.linear(x, self.weight, self.bias)


def as_module(coef: Array, intercept: Array, unit_rows: bool) -> nn.Linear:
    # Built on the meta device, so that the global random state is not drawn from.
    kind = UnitRowLinear if unit_rows else nn.Linear
    module = kind(coef.shape[1], coef.shape[0], device="meta")
    module.weight, module.bias = (
        nn.Parameter(a.clone() if isinstance(a, Tensor) else torch.tensor(to_host(a)))
        for a in (coef, intercept)
    )
    return module.eval()
