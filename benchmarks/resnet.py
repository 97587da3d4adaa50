"""A pretrained ResNet-50 forgets Fashion-MNIST images, beside a fresh fit on the rest."""

import copy
import importlib.util
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from benchmarks.datasets import Dataset, Setup
from benchmarks.measure import heading, row, seconds
from refimpl_torch import LastKCertifiedRemoval

_IMAGES, _FORGOTTEN, _BATCH = 300, 10, 100


def run(setup: Setup) -> None:
    if len(setup.datasets) < 2:
        return
    columns = ["model", "k", "fit, s", "apply, s", "gap before", "gap after", "accuracy, %"]
    heading("ResNet-50: the largest gap from a fresh fit's outputs", columns)
    for (name, pretrained), k in itertools.product(_models(), (1, 2)):
        row([name, k, *_forget(pretrained, k, setup.datasets[1])])


def _forget(pretrained: nn.Module, k: int, data: Dataset) -> list[str]:
    pixels = torch.tensor(data.x[: _IMAGES + 500]).view(-1, 1, 28, 28)
    pixels = nn.functional.pad(pixels / pixels.amax((2, 3), keepdim=True), (2, 2, 2, 2))
    x, y = ((pixels - 0.45) / 0.225).expand(-1, 3, -1, -1), torch.tensor(data.y[: len(pixels)])
    forget, retain = (
        list(zip(x[part].split(_BATCH), y[part].split(_BATCH), strict=True))
        for part in (slice(_FORGOTTEN), slice(_FORGOTTEN, _IMAGES))
    )

    @torch.no_grad()
    def outputs(model: nn.Module) -> Tensor:
        result = model.eval()(x)
        return getattr(result, "logits", result)

    model, removal = copy.deepcopy(pretrained), LastKCertifiedRemoval(10, 1.0, k=k)
    fit = seconds(lambda: removal.fit(model, forget + retain))
    before = outputs(model)
    apply = seconds(lambda: removal.apply(model, forget, retain))
    after = outputs(model)
    removal.verify(model, retain)
    fresh = outputs(removal.fit(copy.deepcopy(pretrained), retain))
    gaps = [f"{(found - fresh).abs().max():.2g}" for found in (before, after)]
    accuracy = (after.argmax(1) == y)[_IMAGES:].float().mean()
    return [f"{fit:.1f}", f"{apply:.1f}", *gaps, f"{100 * accuracy:.1f}"]


def _models() -> Iterator[tuple[str, nn.Module]]:
    """From whichever of the two libraries are installed."""
    if importlib.util.find_spec("timm"):
        import timm

        yield "timm", timm.create_model("resnet50.a1_in1k", pretrained=True, num_classes=10)
    if importlib.util.find_spec("transformers"):
        from transformers import ResNetForImageClassification

        settings = {"num_labels": 10, "ignore_mismatched_sizes": True}
        model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50", **settings)
        yield "transformers", model
