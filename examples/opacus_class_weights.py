"""Class weights break Opacus's bound: `python examples/opacus_class_weights.py`.

With `reduction="mean"`, torch divides the loss by the sum of the batch's class weights, and Opacus
multiplies it back by the number of examples. So one example rescales every other's gradient.
"""

import opacus
import torch

from refimpl.testing import Field, Report, check_opacus


def search(reduction: str, examples: int = 300) -> Report:
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 3)
    model, optimizer, _ = opacus.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        data_loader=torch.utils.data.DataLoader(torch.zeros(64, 8), batch_size=8),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        loss_reduction=reduction,
    )
    loss = torch.nn.CrossEntropyLoss(weight=torch.tensor([1.0, 1.0, 10.0]), reduction=reduction)
    record = Field((8,)), Field((), 0, 2, "int64")
    return check_opacus(model, optimizer, loss, record, examples=examples)


if __name__ == "__main__":
    for reduction in ("mean", "sum"):
        print(f"reduction={reduction!r}: {search(reduction)}\n")
