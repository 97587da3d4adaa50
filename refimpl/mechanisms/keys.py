"""Where randomness comes from: a ChaCha20 key for each draw, under `jit` and `vmap` too.

A transform calls a Python function once, and then reuses what it recorded. So the draw is not
made then. The backend records a call back to the host, which makes the eager draw on the real
values in each run. It gives the mapped elements as leading axes, so each gets noise of its own.
"""

import itertools
import math
import secrets
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from randomgen import ChaCha

from refimpl import checks
from refimpl.dispatch import Array, is_traced, to_host
from refimpl.dispatch.transforms import call_in_each_run, in_place_of, is_recording

Mechanism = Callable[[Array, Any, "NoiseKey"], Array]
"""Adds noise of a scale to an array with any leading axes, in at most one draw from the key."""

# One lock for all keys, so that a key itself can be copied and pickled.
_advancing = threading.Lock()


class NoiseKey:
    """An opaque source of noise. Every draw advances it.

    Without a seed, the operating system keys each draw afresh, so copies, pickles and forks
    share nothing.

    Parameters
    ----------
    seed
        Any integer from 0 makes the draws repeat. Whoever knows or guesses it can subtract the
        noise.

    Examples
    --------
    >>> import refimpl
    >>> refimpl.NoiseKey(seed=7)
    NoiseKey(<seeded>)
    """

    _branch: tuple[int, ...] | None = None

    def __init__(self, seed: int | None = None) -> None:
        self._seed = None if seed is None else checks.integer("seed", seed, minimum=0)
        self._stream = 0
        self._draws = 0

    def __repr__(self) -> str:
        return "NoiseKey()" if self._seed is None else "NoiseKey(<seeded>)"


def key_on_stream(seed: int | None, stream: int) -> NoiseKey:
    """A key whose draws are independent of those on the seed's other streams."""
    key = NoiseKey(seed)
    key._stream = stream
    return key


def next_generator(key: NoiseKey) -> np.random.Generator:
    """The generator of one draw, which advances the key."""
    draw = _next_draw(key)
    if key._seed is None:
        bits = ChaCha(key=secrets.randbits(256), rounds=20)
    else:
        place = (key._stream, draw, *(key._branch or ()))
        bits = ChaCha(np.random.SeedSequence(key._seed, spawn_key=place), rounds=20)
    return np.random.Generator(bits)


def next_secret(key: NoiseKey) -> bytes:
    """256 bits that key one draw, which advances the key."""
    if key._seed is not None:
        return next_generator(key).bytes(32)
    _next_draw(key)
    return secrets.token_bytes(32)


def _next_draw(key: NoiseKey) -> int:
    if key._branch is None:  # a branch draws while its program runs
        require_eager()
    return reserve(key, 1)


def reserve(key: NoiseKey, draws: int) -> int:
    """Advance the key, and return the number of the first draw that it passed."""
    with _advancing:
        key._draws += draws
        return key._draws - draws


def draws_made(key: NoiseKey) -> int:
    return key._draws


def skip_to(key: NoiseKey, draws: int) -> None:
    key._draws = draws


def skip_streams(key: NoiseKey, streams: int) -> None:
    """Before the key's first draw."""
    key._stream += streams


def is_seeded(key: NoiseKey) -> bool:
    return key._seed is not None


def require_eager() -> None:
    if is_recording():
        raise RuntimeError(
            "this call cannot run under jit, vmap, scan or another tracer: one random draw would "
            "be frozen in and reused. Make the call outside it"
        )


def require_key(key: Any) -> None:
    if not isinstance(key, NoiseKey):
        raise TypeError(f"key must be a refimpl.NoiseKey, not a {type(key).__name__}")


def in_each_run(
    mechanism: Mechanism,
    arrays: Sequence[Array],
    scale: Any,
    key: NoiseKey,
    settings: Callable[[], object] = tuple,
) -> list[Array]:
    """`mechanism` on the arrays: at once or, under a transform, whenever the program runs.

    Its derivative is taken to be the identity. A traced `scale` cannot be refused, so one that
    is negative or not finite gives NaN. A run fails if `settings()` has changed since the trace,
    because its owner would report the ε of the new ones.
    """
    if not is_recording():
        noised = _in_one_draw(mechanism, arrays, scale, None, key)
        reserve(key, len(arrays) - 1)  # as a program does, which may need a draw for each
        return noised
    first_draw, traced_settings = reserve(key, len(arrays)), settings()
    runs: dict[tuple[int, int], itertools.count[int]] = defaultdict(itertools.count)

    def run(leaf: int, values: list[Array], scales: Any, device: int | None) -> list[Array]:
        if settings() != traced_settings:
            raise RuntimeError(
                f"the noise settings were {traced_settings} when this function was compiled, but "
                f"are {settings()} now; set them before compiling it, or call jax.clear_caches()"
            )
        if device is None:
            return list(map(np.zeros_like, values))
        own_key = _branch_of(key, first_draw + leaf, device, next(runs[leaf, device]))
        return _in_one_draw(mechanism, values, scale, scales, own_key)

    return call_in_each_run(run, arrays, scale if is_traced(scale) else None)


def _in_one_draw(
    mechanism: Mechanism, arrays: Sequence[Array], scale: Any, scales: Any, key: NoiseKey
) -> list[Array]:
    """Several arrays are laid end to end, since a small one's time all goes to starting a draw."""
    if len(arrays) == 1:
        (x,) = arrays
        return [mechanism(x, scale if scales is None else _per_entry(scales, x.ndim), key)]
    hosts = [np.asarray(to_host(x)) for x in arrays]
    mapped = () if scales is None else scales.shape
    widths = [math.prod(x.shape[len(mapped) :]) for x in hosts]
    rows = [x.reshape(*mapped, width) for x, width in zip(hosts, widths, strict=True)]
    dtype = np.float32 if all(x.itemsize <= 4 for x in hosts) else np.float64
    with np.errstate(all="ignore"):  # a warning would depend on the input
        joined = np.concatenate(rows, axis=-1, dtype=dtype)
        (joined,) = _in_one_draw(mechanism, [joined], scale, scales, key)
        return [
            in_place_of(joined[..., end - width : end].reshape(host.shape).astype(host.dtype), x)
            for x, host, width, end in zip(
                arrays, hosts, widths, itertools.accumulate(widths), strict=True
            )
        ]


def _branch_of(key: NoiseKey, draw: int, device: int, run: int) -> NoiseKey:
    """A key for one run of a reserved draw, whatever the order in which devices ask.

    The first run on the first device makes the draw that an eager call would have.
    """
    child = key_on_stream(key._seed, key._stream)
    child._draws, child._branch = draw, (device, run) if device or run else ()
    return child


def _per_entry(scales: Any, ndim: int) -> Any:
    """One scale for each mapped element, shaped to broadcast over its entries."""
    scales = np.asarray(scales, np.float64)
    scales = np.where((scales >= 0) & (scales < np.inf), np.abs(scales), np.nan)
    return scales.reshape(scales.shape + (1,) * (ndim - scales.ndim))
