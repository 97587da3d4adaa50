"""The memory that a method's matrices take, so that a fit that cannot end does not start."""

import math

from refimpl import limits
from refimpl.algorithms.private_descent import COUNT_SHARE, signal_of, whitens
from refimpl_common.blocks import SUMS_SHARE, Blocks
from refimpl_common.stats import DatasetStats

# Bytes an entry at the peak, the least measured with float32 rows: copies, and float64 noise.
_WEIGHT_BYTES = 48
_SQUARE_BYTES = 44
# A block's temporaries: for each of its entries, and for each of its rows' logits.
_BLOCK_BYTES, _LOGIT_BYTES = 24, 32
_HEADROOM = 0.9  # an allocator cannot use every byte
_SMALL_STREAM = 2**27


def uses_squares(method: str, stats: DatasetStats, mu: float) -> bool:
    """Whether the method is expected to hold width × width matrices."""
    if method == "auto":
        # The fit goes by the noisy count, which may be higher.
        count = stats.people and stats.people + 5 / (mu * math.sqrt(COUNT_SHARE))
        return whitens(signal_of(count, _classes(stats), stats.width, mu), stats.sparse)
    return method != "adam"


def require_room(method: str, stats: DatasetStats, mu: float) -> None:
    width, classes, memory = stats.width, _classes(stats), limits.memory() * (1 - SUMS_SHARE)
    weights = _WEIGHT_BYTES * classes * width
    limits.require_memory(
        weights / (1 - SUMS_SHARE),
        f"a fit of {classes:,} classes at width {width:,}",
        f"classes × width can be at most {memory // _WEIGHT_BYTES:,.0f}",
    )
    if uses_squares(method, stats, mu):
        widest = ((memory - weights) / _SQUARE_BYTES) ** 0.5 // 1
        limits.require_memory(
            (weights + _SQUARE_BYTES * width**2) / (1 - SUMS_SHARE),
            f"method {method!r}, with its {width:,} × {width:,} matrices,",
            f"use method 'adam', which has none, or rows of width at most {widest:,.0f}",
        )


def require_room_for_people(devices: list[Blocks]) -> None:
    """Each person's rows are gathered, at a byte an entry. Some seats stay empty."""
    size = sum(blocks.bytes_kept() for blocks in devices) * 9 // 8
    if (scratch := devices[0].scratch) is not None and not devices[0].sparse:
        scratch.require_room(2 * size)
    else:
        limits.require_memory(size, "gathering each group's rows", "pass a folder as scratch=")


def room_for_rows(blocks: Blocks, classes: int, squares: bool, in_memory: bool) -> float:
    """The bytes of their device in which blocks may be kept. Refuses a device that is too full."""
    backend, width = blocks.backend, blocks.stats.width
    if not blocks.accelerated:
        # A stream takes no memory that grows with it, but a small one is not read for each step.
        return math.inf if in_memory else _SMALL_STREAM
    free = backend.free_memory(blocks.like)
    free = _HEADROOM * (limits.memory() if free is None else free)
    needed = _WEIGHT_BYTES * classes * width + squares * _SQUARE_BYTES * width**2
    needed += blocks.size * (_BLOCK_BYTES * width + _LOGIT_BYTES * classes)
    if needed > free:
        raise MemoryError(
            f"a fit of {classes:,} classes at width {width:,} needs about {needed / 1e9:,.1f} GB "
            f"of the device's memory, but {free / 1e9:,.1f} GB are free; free some, or use the CPU"
        )
    return free - needed


def _classes(stats: DatasetStats) -> int:
    return 2 if stats.classes is None else len(stats.classes)
