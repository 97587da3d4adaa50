"""A store of a table: whether rows are one, and their encoding.

The weights are for encoded rows, and the encoding is fixed by the fit. If every column is declared,
it depends on no row. Otherwise it is one release by `algorithms/table_encoding.py`, which stays
after an erasure, though the erased rows shaped it. The certificate's ε therefore includes it.

Theorem. Let μ be that of the store's (ε, δ), and s the certificate's `encoding_share`. Take two
runs as in `algorithms/descent_to_delete.py`, which differ before an erasure by some rows of one
person. Then the encoding and all the weights from that erasure on are together μ-GDP of each other.

Proof. The release is made at √(s/2)·μ, for a whole person. Ids that look alike count as one, so a
person may lose only some rows, with or without groups. But what they add to each sum is a vector
with no negative entry, within the sum's bound, and two of those are at most √2 bounds apart. So the
release is √s·μ-GDP between the runs. It reads no label, since a class may leave with its last row.
Given the encoding, a row's features depend on its own cells alone, so the theorem of
`descent_to_delete` holds, at 2r/σ = √(1 − s)·μ. Adaptive composition adds the squares. ∎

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
from refimpl.inputs.encoding import Column, Encoding, declarations, even_shares
from refimpl.inputs.ids import Id, person
from refimpl.inputs.reading import FEW_NAMES, NARROW
from refimpl.inputs.tables import Table, as_table
from refimpl.mechanisms.exact_sum import PERSON, ExactSum, cell_counts
from refimpl.mechanisms.keys import NoiseKey
from refimpl.mechanisms.releases import Accountant, Noise
from refimpl.removal.certificate import Guarantee
from refimpl.removal.matrix import squared_lengths
from refimpl.removal.settings import with_encoding

AS_TABLE = "to read it as a table, pass columns={} or declare a column with --columns"
_MANY = 0.05  # of the people: fewer with an odd cell, among unnamed or many columns, are a slip
_SHARED = 16
_FINE = 4  # ramps. A release that gives no column so many had few people to go by
_POWERS = [4.0**k for k in range(-5, 16)]
_ANY_SIZE = (*(-size for size in reversed(_POWERS[:12])), 0.0, *_POWERS)


class _People:
    """As much of `Rows` as an encoding needs, with the same label for all."""

    classes = 2

    def __init__(self, table: Table, owners: list[Id]) -> None:
        numbers: dict[Id, int] = {}
        places = np.array([numbers.setdefault(person(name), len(numbers)) for name in owners])
        self.table, self.total, self.sizes = table, len(numbers), np.bincount(places)[places]

    def count(self) -> ExactSum:
        return ExactSum(lambda: np.asarray(self.total * PERSON, np.int64), (), PERSON, np.zeros(0))

    def histogram(self, cells: Any, size: int, most: int = 1) -> ExactSum:
        found = cells(self.table, np.zeros(len(self.table), np.int32))
        counts = cell_counts(found, size, self.sizes)
        return ExactSum(lambda: counts, (size,), PERSON * math.sqrt(most), np.zeros(0))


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
    people = _People(table, owners)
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
            f"whether they are vectors; scale them to unit norm, or {AS_TABLE}"
        )
    return bool(by_units and lead > 2)


def encoding_of(
    x: Table | Array,
    columns: Any,
    owners: list[Id],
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
    # The release leaves over half of its accountant's μ² for a fit. That half pays for the √2.
    mu = calibrate_mu(guarantee.epsilon, guarantee.delta) * math.sqrt(guarantee.encoding_share)
    (accountant := Accountant(mu, Noise(key))).pay("fit", 1.0, 0.501)
    rows: Any = _People(table, owners)
    released = release_encoding(rows, accountant, table.schema, known)
    assert released is not None
    shared = _SHARED if isinstance(x, Table) else 0  # a matrix has no categories
    is_coarse = all(own.name in known or own.ramps < _FINE for own in released.columns)
    found = [c if c.name in known else _widened(c, shared, is_coarse) for c in released.columns]
    return Encoding.weighted(found, even_shares(found)), guarantee


def _widened(column: Column, shared: int, is_coarse: bool) -> Column:
    """Features cost a store no noise, so it also has some for what the release could not see."""
    if not column.knots and not column.hashes and not column.shared:
        return replace(column, knots=_ANY_SIZE, empty=True, shared=shared)
    knots = column.knots
    if is_coarse and knots and (round(knots[0], 1), round(knots[-1], 1)) != (0, 1):  # as of a flag
        knots = tuple(sorted({*knots, *_ANY_SIZE}))
    shared = max(column.shared, shared) if column.shared and shared else 0
    return replace(column, knots=knots, empty=True, shared=shared)
