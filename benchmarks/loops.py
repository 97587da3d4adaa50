"""Clipping, and the examples' DP-SGD steps, beside what a user would otherwise write."""

import itertools
import runpy
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from opacus import GradSampleModule
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from sklearn.datasets import load_digits
from torch import nn

import refimpl
from benchmarks.datasets import DELTA, Dataset, Setup
from benchmarks.measure import heading, milliseconds, race, ratio, row
from refimpl.accounting import calibrate_noise

# By path, since a dependency installs a package that is also called `examples`.
dp_sgd_torch, dp_sgd_jax = (
    SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / f"examples/dp_sgd_{name}.py")))
    for name in ("torch", "jax")
)
EPSILON, MAX_NORM = dp_sgd_torch.EPSILON, dp_sgd_torch.MAX_NORM
LEARNING_RATE = dp_sgd_torch.LEARNING_RATE


def clipping(setup: Setup) -> None:
    libraries = {
        "torch": (torch.tensor, lambda x: x / x.norm(dim=1, keepdim=True).clamp(min=1)),
        "NumPy": (np.array, lambda x: x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1)),
        "JAX": (
            jnp.asarray,
            jax.jit(lambda x: x / jnp.maximum(jnp.linalg.norm(x, axis=1, keepdims=True), 1)),
        ),
    }
    heading("clip_rows on float32", ["shape", "library", "one line, µs", "ours, µs", "ratio"])
    for shape in ((32, 64), (256, 384), (10_000, 384), (128, 50_000)):
        values = np.random.default_rng(0).standard_normal(shape, np.float32)
        for name, (convert, one_line) in libraries.items():
            x = convert(values)
            entrants = {"theirs": partial(one_line, x), "ours": partial(refimpl.clip_rows, x)}
            theirs, ours = race(entrants, 40).values()
            times = (f"{1e6 * np.median(each):.0f}" for each in (theirs, ours))
            row(["{:,} × {:,}".format(*shape), name, *times, ratio(ours, theirs)])


class Task(NamedTuple):
    data: Dataset
    hidden: int
    rate: float
    steps: int
    noise: float

    @property
    def divisor(self) -> float:
        return self.rate * len(self.data.x)

    def weights(self, seed: int) -> dict[str, np.ndarray]:
        width, rng = self.data.x.shape[1], np.random.default_rng(seed)
        shapes = {"w1": (width, self.hidden), "w2": (self.hidden, self.data.classes)}
        drawn = {name: rng.normal(0, shape[0] ** -0.5, shape) for name, shape in shapes.items()}
        zeros = {"b1": np.zeros(self.hidden), "b2": np.zeros(self.data.classes)}
        return {name: np.float32(values) for name, values in (drawn | zeros).items()}

    def batches(self, seed: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        x, y, key = self.data.x, self.data.y.astype(np.int64), refimpl.NoiseKey(2**32 + seed)
        return ((x[i], y[i]) for i in refimpl.poisson_batches(len(x), self.rate, self.steps, key))


class Trainer(NamedTuple):
    step: Callable[[np.ndarray, np.ndarray], object]
    logits: Callable[[np.ndarray], np.ndarray]


def in_torch(task: Task, seed: int | None, ours: bool, ghost: bool = False) -> Trainer:
    w = {name: torch.tensor(values) for name, values in task.weights(seed or 0).items()}
    model = nn.Sequential(nn.Linear(*w["w1"].shape), nn.Tanh(), nn.Linear(*w["w2"].shape))
    model.load_state_dict(
        {"0.weight": w["w1"].T, "0.bias": w["b1"], "2.weight": w["w2"].T, "2.bias": w["b2"]}
    )
    if ours:
        step = dp_sgd_torch.make_step(model, task.noise, task.divisor, refimpl.NoiseKey(seed))
    else:  # what `PrivacyEngine.make_private` builds, by default or with `grad_sample_mode="ghost"`
        torch.manual_seed(seed or 0)
        optimizer = (DPOptimizerFastGradientClipping if ghost else DPOptimizer)(
            torch.optim.SGD(model.parameters(), LEARNING_RATE),
            noise_multiplier=task.noise,
            max_grad_norm=MAX_NORM,
            expected_batch_size=task.divisor,
        )
        loss = nn.CrossEntropyLoss()
        if ghost:
            wrapped = GradSampleModuleFastGradientClipping(model, max_grad_norm=MAX_NORM)
            loss = DPLossFastGradientClipping(wrapped, optimizer, loss)
        else:
            wrapped = GradSampleModule(model)

        def step(x: torch.Tensor, y: torch.Tensor) -> None:
            optimizer.zero_grad()
            loss(wrapped(x), y).backward()
            optimizer.step()

    return Trainer(
        lambda x, y: step(torch.from_numpy(x), torch.from_numpy(y)),
        lambda x: model.eval()(torch.from_numpy(x)).numpy(force=True),
    )


def in_jax(task: Task, seed: int | None, ours: bool) -> Trainer:
    params = jax.device_put(task.weights(seed or 0))
    if ours:
        optimizer = dp_sgd_jax.optimizer
        step = dp_sgd_jax.make_step(task.noise, task.divisor, refimpl.NoiseKey(seed))
    else:
        optimizer = optax.contrib.dpsgd(LEARNING_RATE, MAX_NORM, task.noise, seed or 0)

        @jax.jit
        def step(params: dict, state: optax.OptState, *batch: jax.Array) -> tuple:
            gradients = jax.vmap(jax.grad(dp_sgd_jax.loss), (None, 0, 0, 0))(params, *batch)
            updates, state = optimizer.update(gradients, state)
            # optax divides by the padded size, which is not public.
            updates = jax.tree.map(lambda u: u * (len(batch[0]) / task.divisor), updates)
            return optax.apply_updates(params, updates), state

    state = optimizer.init(params)

    def advance(x: np.ndarray, y: np.ndarray) -> object:
        nonlocal params, state
        params, state = step(params, state, *dp_sgd_jax.padded(x, y))
        return params

    return Trainer(advance, lambda x: np.asarray(dp_sgd_jax.logits(params, x)))


PEERS = {"Opacus": in_torch, "optax": in_jax}


def tasks(setup: Setup) -> Iterator[Task]:
    """The examples' own task, and a network 25 times as large on the first data set."""
    pixels, y = load_digits(return_X_y=True)
    x, data = np.float32(pixels / 8 - 1), setup.datasets[0]
    digits = Dataset("digits", 10, x[:1500], y[:1500], x[1500:], y[1500:])
    scale = np.float32(data.x.shape[1] ** 0.5)  # entries of about 1, as the digits have
    data = Dataset(
        data.name, data.classes, data.x * scale, data.y, data.x_test * scale, data.y_test
    )
    for each, hidden, rate, steps in ((digits, 32, 0.1, 100), (data, 128, 0.025, 100)):
        yield Task(each, hidden, rate, steps, calibrate_noise(EPSILON, DELTA, rate, steps))


def step_time(setup: Setup) -> None:
    warnings.filterwarnings("ignore", "Full backward hook")
    peers = PEERS | {"Opacus, ghost clipping": partial(in_torch, ghost=True)}
    heading("A step of DP-SGD", ["data", "weights", "peer", "peer, ms", "ours, ms", "ratio"])
    for task, (peer, build) in itertools.product(tasks(setup), peers.items()):
        batches = list(itertools.islice(task.batches(0), 60))

        def entrant(trainer: Trainer, batches: list = batches) -> Callable[[], object]:
            for batch in batches:  # compiles every size
                trainer.step(*batch)
            cycle = itertools.cycle(batches)
            return lambda: trainer.step(*next(cycle))

        entrants = {str(ours): entrant(build(task, None, ours)) for ours in (False, True)}
        theirs, ours = race(entrants, 2 * len(batches)).values()
        size = sum(values.size for values in task.weights(0).values())
        times = milliseconds(theirs), milliseconds(ours), ratio(ours, theirs)
        row([task.data.name, f"{size:,}", peer, *times])


def accuracy(setup: Setup) -> None:
    """Both sides get the same first weights, batches and noise multiplier."""
    warnings.filterwarnings("ignore", "Full backward hook")
    heading(f"DP-SGD's accuracy at ε = {EPSILON:g}", ["data", "peer", "peer, %", "ours, %"])
    for task, (peer, build) in itertools.product(tasks(setup), PEERS.items()):
        scores = np.empty((2, setup.seeds))
        for ours, seed in np.ndindex(scores.shape):
            trainer = build(task, seed, bool(ours))
            for batch in task.batches(seed):
                trainer.step(*batch)
            predicted = trainer.logits(task.data.x_test).argmax(1)
            scores[ours, seed] = 100 * np.mean(predicted == task.data.y_test)
        row(
            [
                task.data.name,
                peer,
                *(f"{s.mean():.1f} ± {s.std(ddof=1) / len(s) ** 0.5:.1f}" for s in scores),
            ]
        )
