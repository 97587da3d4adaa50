"""A trained model as a torch module, which `torch.jit.script` and `torch.export` take."""

import torch
from torch import Tensor, nn

from refimpl.dispatch import Array, to_host
from refimpl.linear.features import Features
from refimpl.linear.head import Head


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


class TableRows(nn.Module):
    """`Features.rows`. It computes in float64, since a column may hold timestamps."""

    source: Tensor
    parts: Tensor
    like: Tensor

    def __init__(self, features: Features, dtype: torch.dtype) -> None:
        super().__init__()
        self.register_buffer("source", _copy(features.source))
        self.register_buffer("parts", torch.stack([_copy(part) for part in features[1:7]]))
        self.register_buffer("like", torch.zeros(0, dtype=dtype))
        # TorchScript cannot type an empty list.
        self.edges = [0, *(edge for span in features.vectors for edge in span)]

    def forward(self, input: Tensor) -> Tensor:
        pieces = input.to(self.parts.dtype).tensor_split(self.edges, dim=-1)
        scaled = []
        for i, piece in enumerate(pieces):
            if i > 0 and i % 2 == 0:
                is_whole = piece.isfinite().all(dim=-1, keepdim=True)
                piece = nn.functional.normalize(piece.where(is_whole, 0.0), dim=-1, eps=1e-300)
            scaled.append(piece)
        x = torch.cat(scaled, dim=-1).index_select(-1, self.source)
        low, high, slope, base, mark, missing = self.parts.unbind()
        ramps = (x.clamp(low, high) - low) * slope + base + (x == low) * mark
        return torch.where(x.isnan(), missing, ramps).to(self.like.dtype)


class Values(nn.Module):
    """A regressor's line and its link, in float64."""

    ramps: Tensor

    def __init__(self, line: nn.Linear, head: Head) -> None:
        super().__init__()
        least, *parts = head.ramps()
        self.line, self.least = line, float(least)
        self.register_buffer("ramps", torch.stack([_copy(part) for part in parts]))

    def forward(self, input: Tensor) -> Tensor:
        rise, start, length = self.ramps.unbind()
        shares: Tensor = ((self.line(input.to(rise.dtype)) - start) / length).clamp(0, 1)
        return (shares * rise).sum(dim=-1) + self.least


def as_module(head: Head, features: Features | None) -> nn.Module:
    # Built on the meta device, so that the global random state is not drawn from.
    kind = UnitRowLinear if head.unit_rows else nn.Linear
    line = kind(head.width, head.coef.shape[0], device="meta")
    line.weight, line.bias = (nn.Parameter(_copy(part)) for part in head.weights())
    module = line if head.link is None else Values(line, head)
    if features is None:
        return module.eval()
    rows = TableRows(features, line.weight.dtype).to(line.weight.device)
    return nn.Sequential(rows, module).eval()


def _copy(a: Array) -> Tensor:
    return a.clone() if isinstance(a, Tensor) else torch.tensor(to_host(a))
