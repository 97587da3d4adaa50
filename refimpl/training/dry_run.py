"""A fit on no rows. What cannot be compiled or run then fails before any budget is spent."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
from array_api_compat import device

from refimpl.algorithms import METHODS, ONE_VS_REST
from refimpl.algorithms.private_descent import Options
from refimpl.dispatch import Array, ProcessGroup
from refimpl.mechanisms import NoiseKey
from refimpl.mechanisms.releases import Accountant, Draw, Noise
from refimpl_common.blocks import Blocks
from refimpl_common.rows import BlockRows
from refimpl_common.sources import Source
from refimpl_common.threads import Threads

_NO_NOISE = 1e12  # a μ at which "auto" whitens
_passed: set[tuple[Any, ...]] = set()


class _Ones(Noise):
    """With no rows there is nothing to hide, and a large draw takes time."""

    def draw(self, draw: Draw) -> Array:
        return np.ones(draw.shape, np.int64)


def dry_run(source: Source, blocks: Blocks, threads: Threads, method: str, whiten: bool) -> None:
    """Once in a process for each device and shape. It reads no row, and its model is dropped."""
    stats = replace(blocks.stats, group_sizes=Counter(), counts=[0])
    if method in ONE_VS_REST or not blocks.accelerated:
        stats.classes = np.arange(2)
    if not blocks.accelerated:  # whose kernels are the same for any shape
        stats.form = stats.form | {"width": 1}
    form = stats.width, len(stats.classes), stats.grouped, stats.multilabel, stats.is_float64
    case = (type(blocks.like), device(blocks.like), *form, stats.sparse, method, whiten)
    if case not in _passed:
        rows = BlockRows([Blocks(source, 0, stats, blocks.backend, threads)], ProcessGroup())
        METHODS[method](
            rows, Accountant(_NO_NOISE if whiten else 1.0, _Ones(NoiseKey())), Options(1)
        )
        _passed.add(case)
