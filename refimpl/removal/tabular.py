"""A store of a table: whether rows are one, their encoding, and the raw cells that it keeps.

The weights are for encoded rows, and the encoding is fixed by the fit. If every column is declared,
it depends on no row. Otherwise it is one release by `algorithms/table_encoding.py`, which stays
after an erasure, though the erased rows shaped it. The certificate's ε therefore includes it.

Theorem. Let μ be that of the store's (ε, δ), and s the certificate's `encoding_share`. Take two
runs as in `algorithms/descent_to_delete.py`, which differ before an erasure by some rows of one
person. Then the encoding and all the weights from that erasure on are together μ-GDP of each other.

Proof. The release is √s·μ-GDP between them. Without groups an id is a person, and is erased whole,
which is the release's own definition. With groups, a person may lose only some rows. But what they
add to each sum is a vector with no negative entry, within the sum's bound, and two of those are at
most √2 bounds apart. So the release is then made at √(s/2)·μ. It reads no label, since a class may
leave with its last row. Given the encoding, a row's features depend on its own cells alone, so the
theorem of `descent_to_delete` holds, at 2r/σ = √(1 − s)·μ. Adaptive composition adds the squares. ∎

The weights' part holds for any number of people together. The encoding's grows with their number,
as in any private model. A private model of the store gets the raw cells and makes an encoding of
its own, inside its own ε, so nothing of this one is in it.

Whether a narrow matrix or a frame is a table is read from the rows, without noise, so that a store
of vectors pays nothing. No one person can change the answer, since input that lies between the two
is refused. Like the solves, the theorem supposes that neither run is refused.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from refimpl.accounting import calibrate_mu
from refimpl.algorithms.table_encoding import TINY, kinds_of_row, release_encoding
from refimpl.dispatch import Array
from refimpl.inputs import containers, tables
from refimpl.inputs.encoding import Column, Encoding, declarations, even_shares
from refimpl.inputs.ids import Id, person
from refimpl.inputs.reading import FEW_NAMES, NARROW, as_vectors
from refimpl.inputs.tables import Schema, Table, as_table
from refimpl.mechanisms.exact_sum import PERSON, ExactSum, cell_counts
from refimpl.mechanisms.keys import NoiseKey
from refimpl.mechanisms.releases import Accountant, Noise
from refimpl.removal.certificate import Guarantee
from refimpl.removal.matrix import squared_lengths
from refimpl.removal.settings import with_encoding

_AS_TABLE = "to read it as a table, pass columns={} or declare a column with --columns"
_MANY = 0.05  # of the people: fewer with an odd cell, among unnamed or many columns, are a slip
_SHARED = 16
_POWERS = [4.0**k for k in range(-5, 16)]
_ANY_SIZE = (*(-size for size in reversed(_POWERS[:12])), 0.0, *_POWERS)


class _People:
    """As much of `Rows` as an encoding needs, with the same label for all."""

    classes = 2

    def __init__(self, table: Table, owners: list[Id]) -> None:
        numbers: dict[Id, int] = {}
        places = np.array([numbers.setdefault(name, len(numbers)) for name in owners])
        self.table, self.total, self.sizes = table, len(numbers), np.bincount(places)[places]

    def count(self) -> ExactSum:
        return ExactSum(lambda: np.asarray(self.total * PERSON, np.int64), (), PERSON, np.zeros(0))

    def histogram(self, cells: Any, size: int, most: int = 1) -> ExactSum:
        found = cells(self.table, np.zeros(len(self.table), np.int32))
        counts = cell_counts(found, size, self.sizes)
        return ExactSum(lambda: counts, (size,), PERSON * math.sqrt(most), np.zeros(0))


def no_embedding(texts: list[str]) -> Array:
    """Stands in for the embedder, so that all else is checked before the slow part."""
    return np.zeros((len(texts), 1), np.float32)


def in_one_piece(X: Any) -> Any:
    """A pandas frame of one float type as a `Table`. Column by column, a wide one takes long."""
    names = containers.column_names(X) or []
    if not (
        hasattr(X, "iloc") and len({*names}) == X.shape[-1] > 1 and len(kinds := {*X.dtypes}) == 1
    ):
        return X
    is_float = kinds.pop() in (np.float32, np.float64)
    return Table(Schema((*names,), (0,) * len(names)), X.to_numpy()) if is_float else X


def is_table(x: Table | Array, owners: list[Id], by_units: bool) -> bool:
    """For undeclared input: whether people have cells that are no numbers, or unlike units."""
    if not isinstance(x, Table) and x.shape[1] >= NARROW:
        return False
    if (table := as_table(x)).vectors:
        return True
    is_off = ~(np.abs(squared_lengths(table.numbers) - 1) < 0.05)  # a unit vector is a vector
    kinds = kinds_of_row(numbers := table.numbers[is_off])
    sizes = np.abs(numbers[kinds == 1])
    peaks, least = sizes.max(axis=1), np.where(sizes > 0, sizes, np.inf).min(axis=1)
    unlike = np.flatnonzero(is_off)[kinds == 1][(peaks > TINY) | (peaks > 10 * TINY * least)]
    if not (len(odd := np.flatnonzero(is_off)[kinds == 2]) or (by_units and len(unlike))):
        return False
    people = _People(table, list(map(person, owners)))
    # Vectors have no odd cell at all, so one person's can only have them refused.
    is_few = table.schema.is_named and table.shape[1] < FEW_NAMES
    if len({person(owners[row]) for row in odd.tolist()}) > (
        1 if is_few else 1 + _MANY * people.total
    ):
        return True
    lead = 2 * np.sum(1 / people.sizes[unlike]) - people.total  # which one person moves by under 2
    if by_units and 0 < lead <= 2:
        raise ValueError(
            "about half of the rows of X have columns of very different sizes, so it is unclear "
            f"whether they are vectors; scale them to unit norm, or {_AS_TABLE}"
        )
    return bool(by_units and lead > 2)


def is_plain_columns(X: Any) -> bool:
    """Whether only a table's reader takes it: a file's columns, a dict of them, or dicts."""
    return isinstance(X, Table) or (tables.is_frame(X) and not hasattr(X, "shape"))


def as_matrix(X: Any, x: Table | Array) -> Array:
    """The vectors of an `X` that is no table, and that a `TableReader` has read as `x`."""
    try:
        if not isinstance(x, Table):
            return containers.features(x)
        if not is_plain_columns(X):
            return containers.features(X, one_dtype=True)
        with np.errstate(over="ignore"):
            odd = np.argwhere(~np.isfinite(x.numbers.astype(np.float32)))
        for row, j in odd[:1].tolist():
            raise ValueError(f"row {row} of X has no finite number in the column {x.columns[j]!r}")
        return as_vectors(x, np.float32)
    except ValueError as error:
        if x.shape[1] < NARROW:
            error.add_note(f"too few rows are like that to make X a table; {_AS_TABLE}")
        raise


def encoding_of(
    x: Table | Array,
    columns: Any,
    ids: list[Id],
    groups: list[Id] | None,
    guarantee: Guarantee,
    keeps_radius: bool,
    key: NoiseKey,
) -> tuple[Encoding, Guarantee]:
    """The declared encoding, or else a released one and the guarantee that pays for it."""
    known = declarations(columns, (table := as_table(x)).schema)
    if len(known) == table.shape[1]:
        return Encoding.declared(table.schema, columns), guarantee
    guarantee = with_encoding(guarantee, keeps_radius)
    assert guarantee.encoding_share is not None
    share = guarantee.encoding_share / (1 if groups is None else 2)
    # The release leaves over half of its accountant's μ² for a fit, which is put aside here.
    mu = calibrate_mu(guarantee.epsilon, guarantee.delta) * math.sqrt(2 * share)
    (accountant := Accountant(mu, Noise(key))).pay("fit", 1.0, 0.501)
    rows: Any = _People(table, ids if groups is None else list(map(person, groups)))
    released = release_encoding(rows, accountant, table.schema, known)
    assert released is not None
    shared = _SHARED if isinstance(x, Table) else 0  # a matrix has no categories
    found = [own if own.name in known else _widened(own, shared) for own in released.columns]
    return Encoding.weighted(found, even_shares(found)), guarantee


def _widened(column: Column, shared: int) -> Column:
    """Features cost a store no noise, so it also has some for what the release could not see."""
    if not column.knots and not column.hashes and not column.shared:
        return replace(column, knots=_ANY_SIZE, empty=True, shared=shared)
    return replace(
        column, empty=True, shared=max(column.shared, shared) if column.shared and shared else 0
    )
