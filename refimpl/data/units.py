"""Noticing a table whose columns have very different units.

A row is scaled to unit norm, so its largest columns drown the others.
"""

import warnings
from typing import Any

import numpy as np

from refimpl.data.sparse import expanded
from refimpl.dispatch import Array, backend_of, to_host

_ROWS, _FEWEST_ROWS, _ENTRIES = 256, 8, 2**16
_RATIO = 30
_NARROW = 32
"""Wider rows are often embeddings or pixels, in which a few columns are always next to zero."""


class UnitCheck:
    """It looks at the first rows on the host, and changes nothing about how they are read."""

    def __init__(self) -> None:
        self._rows = 0
        self._log_sums: Array = 0.0
        self._counts: Array = 0

    def add(self, x: Array) -> None:
        wanted = min(_ROWS, max(_FEWEST_ROWS, _ENTRIES // x.shape[1])) - self._rows
        if wanted <= 0 or backend_of(x).on_accelerator(x):
            return
        sizes = np.abs(expanded(to_host(x[: min(wanted, x.shape[0]), ...])).astype(np.float64))
        # Zeros are left out, so that rare words and dark pixels are no smaller unit.
        self._log_sums += np.log(np.where(sizes > 0, sizes, 1)).sum(axis=0)
        self._counts += (sizes > 0).sum(axis=0)
        self._rows += len(sizes)

    def warn(self, names: Any) -> None:
        if self._rows < _FEWEST_ROWS or not len(seen := np.flatnonzero(self._counts >= 4)):
            return
        typical = self._log_sums[seen] / self._counts[seen]
        order = np.argsort(typical)
        small, large = order[0 if len(order) <= _NARROW else (len(order) - 1) // 4], order[-1]
        if typical[large] - typical[small] > np.log(_RATIO):
            a, b = (int(seen[j]) if names is None else names[seen[j]] for j in (large, small))
            warnings.warn(
                f"the columns of X have very different units: column {a!r} is over {_RATIO} times "
                f"as large as column {b!r}. Each row is scaled to unit norm, so the small ones are "
                "drowned and accuracy suffers. Standardise each column with a public centre and "
                "scale, such as its known range; a scaler fitted on the private rows would leak",
                stacklevel=2,
            )
