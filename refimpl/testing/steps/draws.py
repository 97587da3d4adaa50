"""Runs of a mechanism on two batches: call by call, many to a call, or mapped by its library."""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from refimpl.dispatch import Array
from refimpl.testing.steps.outputs import Runs, joined, paired, tabulate, tabulate_draws
from refimpl.testing.steps.records import Batch
from refimpl.testing.steps.search import Search
from refimpl.testing.target import CannotRun

DRAWS = "one", "many", "mapped"
_MOST_MAPPED, _MOST_NUMBERS = 256, 2**18
"""In one mapped call. It has one size, so that JAX compiles once for each size of batch."""
_STRAY = "it draws from something other than {}"
"""Such noise would be drawn once for all the runs, and raise a false alarm."""


def implied_draws(function: Any, fields: int) -> Literal["one", "many", "mapped"]:
    """An argument that it needs beside its fields says how it draws."""
    needed = _needed(function)
    if len(needed) > fields and "key" in needed:
        return "mapped"
    return "many" if len(needed) > fields and "size" in needed else "one"


def _needed(function: Any) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # it is built in
        return []
    return [each.name for each in parameters if each.default is each.empty]


class Drawer:
    def __init__(self, search: Search, draws: str) -> None:
        self.search, self.draws = search, draws
        self.rng = np.random.default_rng([search.space.seed, 1])
        self.mapped: Callable[..., Any] | None = None

    def sample(self, batches: Sequence[Batch], runs: int, coupled: bool = False) -> Runs:
        """`coupled` runs, if they are mapped, share their keys. They are no evidence."""
        search = self.search
        if self.draws == "one":
            outputs = search.outputs(batches, runs)
            return paired(tabulate(outputs[::2]), tabulate(outputs[1::2]))
        if self.draws == "many":
            return paired(*(self._read(search.function, b, runs, size=runs) for b in batches))
        mapped, parts = self.mapped or self._map(batches[0]), []
        for done in range(0, runs, self.size):
            seeds = [0, 0] if coupled else self.rng.integers(1, 2**63, size=2).tolist()
            count = min(self.size, runs - done)
            sides = zip(batches, seeds, strict=True)
            parts.append(paired(*(self._read(mapped, b, count, seed=s, n=count) for b, s in sides)))
        return joined(parts)

    def _read(self, function: Callable[..., Any], batch: Batch, runs: int, **named: int) -> Runs:
        def read(*arguments: Array) -> Runs:
            draws = function(*arguments, **named)
            try:
                return tabulate_draws(draws, runs)
            except ValueError as error:
                raise CannotRun(f"with draws={self.draws!r}, {error}") from None

        self.search.calls += runs
        found: Runs = self.search.guarded(read, batch)
        return found

    def _map(self, batch: Batch) -> Callable[..., Any]:
        search = self.search
        mapper = _in_jax if search.target.backend.name == "jax" else _in_torch

        def attempt(*arguments: Array) -> Any:
            try:
                return mapper(search.function, arguments)
            except Exception as error:
                reason = f"{type(error).__name__}: {error}".splitlines()[0]
                raise CannotRun(f"it cannot be mapped ({reason}); use draws='one'") from error

        self.size, mapped = search.guarded(attempt, batch)
        self.mapped = mapped
        return mapped  # type: ignore[no-any-return]


def _size(width: int) -> int:
    return min(max(_MOST_NUMBERS // max(width, 1), 16), _MOST_MAPPED)


def _in_jax(step: Callable[..., Any], example: Sequence[Array]) -> tuple[int, Callable[..., Any]]:
    """What does not depend on the key, such as a gradient, is computed once for all the runs."""
    import jax

    def one(key: Array, batch: Sequence[Array]) -> tuple[Array, ...]:
        is_first = _needed(step)[:1] == ["key"]
        return tuple(jax.tree.leaves(step(key, *batch) if is_first else step(*batch, key=key)))

    key = jax.random.key(0, impl="threefry2x32")
    # Each has a function of its own, or the second would come from JAX's cache.
    first, second = (jax.make_jaxpr(partial(one))(key, example) for _ in range(2))
    same = str(first) == str(second) and all(
        a is b or bool((a == b).all()) for a, b in zip(first.consts, second.consts, strict=True)
    )
    if not same or "callback" in str(first):
        raise ValueError(_STRAY.format("its key"))
    size = _size(sum(math.prod(leaf.shape) for leaf in first.out_avals))

    @jax.jit
    def many(words: Array, batch: Sequence[Array]) -> tuple[Array, ...]:
        return jax.vmap(one, (0, None))(jax.random.wrap_key_data(words, impl="threefry2x32"), batch)

    def mapped(*batch: Array, seed: int, n: int) -> tuple[Array, ...]:
        leaves = many(
            np.random.default_rng(seed).integers(2**32, size=(size, 2), dtype=np.uint32), batch
        )
        return tuple(np.asarray(leaf)[:n] for leaf in leaves)

    return size, mapped


def _in_torch(step: Callable[..., Any], example: Sequence[Array]) -> tuple[int, Callable[..., Any]]:
    import torch
    from torch.utils._pytree import tree_leaves

    def mapped(*batch: Array, seed: int, n: int) -> tuple[Array, ...]:
        many = torch.vmap(lambda _: tuple(tree_leaves(step(*batch))), randomness="different")
        device = batch[0].device
        generator = torch.default_generator
        if device.type == "cuda":
            generator = torch.cuda.default_generators[device.index]
        state = generator.get_state()
        try:
            generator.manual_seed(seed)
            leaves: tuple[Array, ...] = many(torch.empty(n, device=device))
            return leaves
        finally:
            generator.set_state(state)

    first, second = (
        tabulate_draws(mapped(*map(torch.clone, example), seed=0, n=2), 2).values for _ in range(2)
    )
    if not np.allclose(first, second, rtol=1e-5, atol=0):
        raise ValueError(_STRAY.format("torch's own generator"))
    return 16 * _size(first.shape[1]), mapped
