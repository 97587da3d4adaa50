"""DP-SGD on a small network, in torch. The number of rows and the test set are public."""

from collections.abc import Callable

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import refimpl
from refimpl.accounting import calibrate_noise
from refimpl_torch import clipped_gradient_sum

EPSILON, DELTA, RATE, STEPS, MAX_NORM, LEARNING_RATE = 3.0, 1e-5, 0.1, 100, 1.0, 1.0


def make_step(model: nn.Module, noise: float, divisor: float, key: refimpl.NoiseKey) -> Callable:
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)

    def step(x: Tensor, y: Tensor) -> None:
        total = clipped_gradient_sum(model, nn.functional.cross_entropy, x, y, MAX_NORM)
        total = refimpl.noisy(total, noise * MAX_NORM, key)
        for name, p in model.named_parameters():
            p.grad = total[name] / divisor  # never the batch's size, which is private
        optimizer.step()

    return step


if __name__ == "__main__":
    pixels, labels = load_digits(return_X_y=True)
    x, y, n = torch.tensor(pixels / 8 - 1, dtype=torch.float32), torch.tensor(labels), 1500
    model, key = nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10)), refimpl.NoiseKey()
    step = make_step(model, calibrate_noise(EPSILON, DELTA, RATE, STEPS), RATE * n, key)
    for batch in refimpl.poisson_batches(n, RATE, STEPS, key):
        step(x[batch], y[batch])
    accuracy = (model(x[n:]).argmax(1) == y[n:]).float().mean()
    print(f"test accuracy {accuracy:.3f} at epsilon {EPSILON}, delta {DELTA}")
