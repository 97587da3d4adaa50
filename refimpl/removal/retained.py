"""What a `RemovableClassifier` keeps beside its weights: its rows, its ledger and its report."""

import hashlib
import hmac
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from refimpl.dispatch import Array
from refimpl.inputs.ids import Id, person
from refimpl.inputs.labels import class_indices
from refimpl.inputs.sparse import is_scipy
from refimpl.removal import matrix
from refimpl.removal.certificate import ClassWeight, Guarantee, VerificationError
from refimpl.removal.ledger import Ledger, Proof, check_chain, forgotten

_ARRAYS = ("labels", "digests", "live")


@dataclass(frozen=True)
class Retained:
    """The rows, on the host. A forgotten one keeps its position for the solver, until `compact`."""

    x: Array
    """Dense or sparse: see `matrix`."""
    labels: Array
    """Indices into the class list."""
    ids: list[Id | None]
    """None where a row was forgotten."""
    digests: Array
    """Each row's SHA-256, so that a removal need not hash every row again."""
    live: Array
    shared: frozenset[Id]
    """Each `person` key that several ids had, so that most removals need not look for others."""

    @classmethod
    def of(cls, x: Array, labels: Array, ids: list[Id]) -> Self:
        """Takes ownership of the arrays."""
        table = row_digests(x, labels, ids)
        return cls(x, labels, list(ids), table, np.ones(len(ids), dtype=bool), _shared(ids))

    @property
    def count(self) -> int:
        return int(self.live.sum())

    def live_ids(self) -> list[Id]:
        return [name for name in self.ids if name is not None]

    def commitment(self, secret: bytes) -> str:
        return hmac.new(secret, self.digests[self.live].tobytes(), "sha256").hexdigest()

    def positions(self, ids: Iterable[Id]) -> Array:
        wanted = set(ids)
        return np.array([at for at, name in enumerate(self.ids) if name in wanted], np.intp)

    def without(self, positions: Array) -> Self:
        """Shares its arrays with this object, whose rows stay until `wipe`."""
        ids, live = self.ids.copy(), self.live.copy()
        for at in positions.tolist():
            ids[at] = None
        live[positions] = False
        from refimpl_common.removal.sparse import without_rows  # which predicting does not need

        x = without_rows(self.x, positions) if is_scipy(self.x) else self.x
        return replace(self, x=x, ids=ids, live=live)

    def extended(self, x: Array, labels: Array, ids: list[Id]) -> Self:
        """A compact copy with more rows. The old digests stay, so a changed row still shows."""
        old, new = self.compact(), self.of(x, labels, ids)
        arrays = {n: np.concatenate([getattr(old, n), getattr(new, n)]) for n in _ARRAYS}
        names = old.live_ids() + ids
        return replace(
            old, x=matrix.stacked(old.x, x), ids=[*names], shared=_shared(names), **arrays
        )

    def wipe(self, positions: Array) -> None:
        self.labels[positions] = self.digests[positions] = 0
        if is_scipy(self.x):  # of which `without` has made a copy
            self.x.data[:] = self.x.indices[:] = 0
        else:
            self.x[positions] = 0

    def compact(self) -> Self:
        """A copy that shows no trace of where rows were."""
        arrays = {name: getattr(self, name)[self.live] for name in _ARRAYS}
        return replace(self, x=self.x[self.live], ids=[*self.live_ids()], **arrays)

    def relabelled(self, old: Array, new: Array) -> Self:
        """A compact copy, whose labels count the `new` classes."""
        rows = self.compact()
        return self.of(rows.x, class_indices(old[rows.labels], new), rows.live_ids())

    def occurring(self, classes: Array) -> Array:
        """The classes that have a row. Any other name would show that a forgotten row had it."""
        has_rows = np.bincount(self.labels[self.live], minlength=len(classes)) > 0
        if has_rows.all():
            return classes
        # A string dtype is as wide as the longest name.
        dtype = None if classes.dtype.kind == "U" else classes.dtype
        return np.array(classes[has_rows].tolist(), dtype)


@dataclass(frozen=True)
class RemovalReport:
    """The part that goes wherever the weights go, even into an export."""

    guarantee: Guarantee
    classes_public: bool
    certificate_sha256: str
    salt: bytes = field(repr=False)
    """The key of that certificate's hash of the weights. It is empty for one of version 1."""
    class_weight: ClassWeight = ()
    proof: Proof | None = field(default=None, repr=False)
    """Of a signed store: its last `certificate`, with no id shown, and the earlier ones' hashes."""


@dataclass(frozen=True)
class RemovalState:
    """The part that `forget` and `verify` need. It is as sensitive as the data."""

    rows: Retained = field(repr=False)
    secret: bytes = field(repr=False)
    """The key of the last certificate's hash of the rows. Each removal replaces it."""
    ledger: Ledger
    dtype_eps: float
    """The weights were rounded to this relative precision, whatever dtype holds them now."""
    index_ignored: bool = False
    """Whether the ids are the row numbers of a frame that had another index."""
    numbered: bool = False
    """Whether the ids are row numbers, which say nothing of people. Version 1 does not tell."""

    def check(self, hash_again: bool = False) -> None:
        """That the ledger is whole, and the rows are its last certificate's."""
        check_chain(self.ledger)
        rows = self.rows
        if kept := forgotten(self.ledger).keys() & set(rows.ids):
            raise VerificationError(f"the id {min(kept)!r} is certified as forgotten, but is kept")
        if hash_again:
            rows = replace(rows, digests=row_digests(rows.x, rows.labels, rows.ids))
        if rows.commitment(self.secret) != self.ledger[-1].rows_sha256:
            raise VerificationError("the rows, labels or ids are not those last certified")

    def overlap(self, new: Self) -> tuple[bool, bool]:
        """Whether a new fit shares a person with this one, and whether a row under one id."""
        before, after = (
            dict(zip(matrix.loose_hashes(rows.x), map(str, rows.ids), strict=True))
            for rows in (self.rows.compact(), new.rows)
        )
        same_row = any(before.get(row) == name for row, name in after.items())
        if self.numbered or new.numbered:
            return not before.keys().isdisjoint(after), same_row
        return not {*map(str, self.rows.live_ids())}.isdisjoint(map(str, new.rows.ids)), same_row

    def next_number(self) -> int:
        """For a model whose ids are row numbers. None is used twice, even a forgotten one."""
        return max(map(int, [*self.rows.live_ids(), *forgotten(self.ledger)])) + 1


def row_digests(x: Array, labels: Array, ids: Sequence[Id | None]) -> Array:
    """For each row, the SHA-256 of the JSON `[id, label]` and then its values."""
    if not x.shape[0] == len(labels) == len(ids):
        raise ValueError("the rows, the labels and the ids differ in number")
    digests = bytearray()
    for row, label, name in zip(matrix.certified_bytes(x), labels.tolist(), ids, strict=True):
        # `json.dumps` of the pair would take longer than the hash.
        text = name if type(name) is int else json.dumps(name)
        digest = hashlib.sha256(f"[{text}, {label}]".encode())
        digest.update(row)
        digests += digest.digest()
    return np.frombuffer(digests, np.uint8).reshape(len(ids), 32)


def _shared(ids: list[Id]) -> frozenset[Id]:
    counts = Counter(person(name) for name in set(ids) if isinstance(name, str))
    return frozenset(key for key, count in counts.items() if count > 1)
