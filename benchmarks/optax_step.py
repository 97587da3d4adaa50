"""One search of a jitted `optax.contrib.dpsgd` step, as a process: DRAWS SHARE SECONDS [RUNS]."""

import json
import sys
import time

import jax
import optax

from refimpl.accounting import calibrate_mu
from refimpl.testing import Field, find_violation


def main(draws: str, share: float, seconds: float, runs: int | None = None) -> None:
    keys = jax.random.split(jax.random.key(0), 3)
    shapes = (8, 16), (16,), (16, 3)
    params = [jax.random.normal(key, shape) / 4 for key, shape in zip(keys, shapes, strict=True)]

    def loss(params: list[jax.Array], x: jax.Array, y: jax.Array) -> jax.Array:
        logits = jax.nn.relu(x @ params[0] + params[1]) @ params[2]
        return optax.softmax_cross_entropy_with_integer_labels(logits, y)

    @jax.jit
    def step(x: jax.Array, y: jax.Array, key: jax.Array) -> list[jax.Array]:
        optimizer = optax.contrib.dpsgd(0.1, 1.0, share / calibrate_mu(1, 1e-5), key)
        gradients = jax.vmap(jax.grad(loss), (None, 0, 0))(params, x, y)
        updates, _ = optimizer.update(gradients, optimizer.init(params))
        return [len(x) * update for update in updates]  # optax divides by the private count

    seeded = jax.jit(lambda x, y, seed: step(x, y, jax.random.key(seed)))
    seeds = iter(range(2**31))
    mechanism = step if draws == "mapped" else lambda x, y: seeded(x, y, next(seeds))
    record, start = (Field((8,)), Field((), 0, 2, "int32")), time.perf_counter()
    report = find_violation(mechanism, record, 1, 1e-5, backend="jax", seconds=seconds, runs=runs)
    made = int(report.effort.split()[1].replace(",", ""))
    verdict = "unsafe" if report.failures else "safe" if report.safe else "inconclusive"
    print(json.dumps([verdict, made, time.perf_counter() - start]))


if __name__ == "__main__":
    main(sys.argv[1], *map(json.loads, sys.argv[2:]))
