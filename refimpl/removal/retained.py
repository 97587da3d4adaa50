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
    groups: list[Id | None] | None = None
    """Whose each row is. Without them, an id is a person."""
    cells: Array = None
    """A table's, as `matrix.cells_of` gives them. `x` is then their encoding."""

    @classmethod
    def of(
        cls,
        x: Array,
        labels: Array,
        ids: list[Id],
        groups: list[Id] | None = None,
        cells: Array = None,
    ) -> Self:
        """Takes ownership of the arrays."""
        table = row_digests(x if cells is None else cells, labels, ids, groups)
        live, shared = np.ones(len(ids), dtype=bool), _shared(ids) | _shared(groups or [])
        return cls(x, labels, [*ids], table, live, shared, [*groups] if groups else None, cells)

    @property
    def count(self) -> int:
        return int(self.live.sum())

    @property
    def given(self) -> Array:
        """The values as they came, which are saved and hashed."""
        return self.x if self.cells is None else self.cells

    def names(self, unit: str) -> list[Id | None]:
        """Each row's id or, for the unit "group", its person's."""
        return self.groups if self.groups and unit == "group" else self.ids

    def live_ids(self, unit: str = "row") -> list[Id]:
        return [name for name in self.names(unit) if name is not None]

    def live_groups(self) -> list[Id] | None:
        return self.live_ids("group") if self.groups else None

    def commitment(self, secret: bytes) -> str:
        return hmac.new(secret, self.digests[self.live].tobytes(), "sha256").hexdigest()

    def positions(self, ids: Iterable[Id], unit: str) -> Array:
        wanted = set(ids)
        return np.array([at for at, name in enumerate(self.names(unit)) if name in wanted], np.intp)

    def without(self, positions: Array) -> Self:
        """Shares its arrays with this object, whose rows stay until `wipe`."""
        ids, groups, live = self.ids.copy(), self.groups and self.groups.copy(), self.live.copy()
        for at in positions.tolist():
            ids[at] = (groups or ids)[at] = None
        live[positions] = False
        from refimpl_common.removal.sparse import without_rows  # which predicting does not need

        x = without_rows(self.x, positions) if is_scipy(self.x) else self.x
        return replace(self, x=x, ids=ids, groups=groups, live=live)

    def extended(self, new: Self) -> Self:
        """A compact copy with more rows. The old digests stay, so a changed row still shows."""
        old = self.compact()
        arrays = {n: np.concatenate([getattr(old, n), getattr(new, n)]) for n in _ARRAYS}
        ids, groups = old.live_ids() + new.live_ids(), old.live_groups()
        groups = groups and groups + new.live_ids("group")
        return replace(
            old,
            x=matrix.stacked(old.x, new.x),
            cells=None if old.cells is None else np.concatenate([old.cells, new.cells]),
            ids=[*ids],
            groups=[*groups] if groups else None,
            shared=_shared(ids) | _shared(groups or []),
            **arrays,
        )

    def wipe(self, positions: Array) -> None:
        self.labels[positions] = self.digests[positions] = 0
        if is_scipy(self.x):  # of which `without` has made a copy
            self.x.data[:] = self.x.indices[:] = 0
        else:
            self.x[positions] = self.given[positions] = 0

    def compact(self) -> Self:
        """A copy that shows no trace of where rows were."""
        names = (*_ARRAYS, "x", *(() if self.cells is None else ["cells"]))
        arrays = {name: getattr(self, name)[self.live] for name in names}
        groups = self.groups and [*self.live_ids("group")]
        ids = self.live_ids()
        shared = self.shared and _shared(ids) | _shared(self.live_groups() or [])
        return replace(self, ids=[*ids], groups=groups, shared=shared, **arrays)

    def relabelled(self, old: Array, new: Array, grouped: bool = False) -> Self:
        """A compact copy, whose labels count the `new` classes. If it is to be `grouped` and is
        not yet, each id becomes a group.
        """
        rows = self.compact()
        groups = rows.live_ids("group") if grouped or rows.groups else None
        labels = class_indices(old[rows.labels], new)
        return self.of(rows.x, labels, rows.live_ids(), groups, rows.cells)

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
        for unit in ("row", "group") if rows.groups else ("row",):
            for name in forgotten(self.ledger, unit).keys() & set(rows.names(unit)):
                raise VerificationError(f"the id {name!r} is certified as forgotten, but is kept")
        if hash_again:
            rows = replace(
                rows, digests=row_digests(rows.given, rows.labels, rows.ids, rows.groups)
            )
        if rows.commitment(self.secret) != self.ledger[-1].rows_sha256:
            raise VerificationError("the rows, labels or ids are not those last certified")

    def overlap(self, new: Self) -> tuple[bool, bool]:
        """Whether a new fit shares a person with this one, and whether a row under one id."""
        before, after = (
            dict(zip(matrix.loose_hashes(rows.given), map(str, rows.ids), strict=True))
            for rows in (self.rows.compact(), new.rows)
        )
        same_row = any(before.get(row) == name for row, name in after.items())
        if self.numbered or new.numbered:
            return not before.keys().isdisjoint(after), same_row
        people = {*map(str, self.rows.live_ids("group"))}
        return same_row or not people.isdisjoint(map(str, new.rows.names("group"))), same_row

    def next_number(self) -> int:
        """For a model whose ids are row numbers. None is used twice, even a forgotten one."""
        return max(map(int, [*self.rows.live_ids(), *forgotten(self.ledger)])) + 1


def row_digests(
    x: Array, labels: Array, ids: Sequence[Id | None], groups: Sequence[Id | None] | None
) -> Array:
    """Each row's SHA-256: of the JSON `[id, label]` or `[id, label, group]`, and its values."""
    if not x.shape[0] == len(labels) == len(ids):
        raise ValueError("the rows, the labels and the ids differ in number")
    digests, rest = bytearray(), labels.tolist()
    if groups:
        rest = [f"{label}, {json.dumps(group)}" for label, group in zip(rest, groups, strict=True)]
    for row, label, name in zip(matrix.certified_bytes(x), rest, ids, strict=True):
        # `json.dumps` of the pair would take longer than the hash.
        text = name if type(name) is int else json.dumps(name)
        digest = hashlib.sha256(f"[{text}, {label}]".encode())
        digest.update(row)
        digests += digest.digest()
    return np.frombuffer(digests, np.uint8).reshape(len(ids), 32)


def _shared(ids: list[Id]) -> frozenset[Id]:
    counts = Counter(person(name) for name in set(ids) if isinstance(name, str))
    return frozenset(key for key, count in counts.items() if count > 1)
