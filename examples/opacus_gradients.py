"""Check Opacus's clipped gradients: `python examples/opacus_gradients.py`."""

import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer

from refimpl.testing import check


def clipped_gradient_sum(
    w: torch.Tensor, x: torch.Tensor, y: torch.Tensor, max_norm: float
) -> torch.Tensor:
    head = torch.nn.Linear(w.shape[1], w.shape[0], bias=False)
    head.weight = torch.nn.Parameter(w.clone())
    model = GradSampleModule(head, loss_reduction="sum")
    optimizer = DPOptimizer(
        torch.optim.SGD(model.parameters()),
        noise_multiplier=0,
        max_grad_norm=max_norm,
        expected_batch_size=None,
        loss_reduction="sum",
    )
    torch.nn.functional.cross_entropy(model(x), y, reduction="sum").backward()
    optimizer.clip_and_accumulate()
    return head.weight.summed_grad


if __name__ == "__main__":
    print(check("clipped_gradient_sum", clipped_gradient_sum, backend="torch"))
