"""The usual attack on one vector, which needs only the table of token embeddings.

`posterior.py` also uses the tokens' frequencies, and `context.py` the rest of the text.
"""

from array_api_compat import array_namespace

from refimpl.dispatch import Array

_SCORES_AT_A_TIME = 2**22


def nearest_neighbour(vectors: Array, table: Array) -> Array:
    """For each vector, the index of the table's nearest row."""
    xp, count = array_namespace(vectors), vectors.shape[0]
    half_squares = xp.sum(table * table, axis=1) / 2
    size = max(1, _SCORES_AT_A_TIME // table.shape[0])
    parts = (vectors[start : min(start + size, count), :] for start in range(0, count, size))
    return xp.concat([xp.argmax(part @ table.mT - half_squares, axis=1) for part in parts])
