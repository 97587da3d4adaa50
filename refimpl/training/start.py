"""`start=`: an earlier private model, checked against a fit and put into that fit's terms."""

import hashlib
import math
from dataclasses import astuple, dataclass, replace
from typing import Any, Self

import numpy as np

from refimpl.algorithms.earlier_model import Earlier
from refimpl.dispatch import Array, to_host
from refimpl.embedding import Embedder, name_of
from refimpl.inputs import raw, tables
from refimpl.inputs.cells import read_cell
from refimpl.inputs.encoding import CONSTANT, Column, Encoding, declarations
from refimpl.inputs.reading import schema_in
from refimpl.linear.algebra import product
from refimpl.linear.estimator import declared_columns, head_of
from refimpl.linear.head import Head
from refimpl.training.report import Handover, PrivacyReport
from refimpl_common.survey import Survey

_FAINT = 30  # a fit's strength over √columns, below which its own encoding would be very coarse
_FAR_STRONGER = 3


@dataclass(frozen=True)
class Start:
    head: Head
    """With float64 weights on the host."""
    report: PrivacyReport
    sha256: str
    columns: Any
    """Its declarations."""

    @classmethod
    def of(cls, model: Any, kind: str) -> Self:
        from refimpl.removal.certificate import head_hash  # only a start needs that package

        if (found := getattr(model, "_kind", None)) == "RemovableClassifier":
            raise ValueError(
                "a store or its export cannot be a start, since it is not private and the new "
                "model would reveal its rows; start from a private model"
            )
        if found != kind:
            raise TypeError(f"start must be a fitted {kind}, not a {type(model).__name__}")
        head = head_of(model)
        coef, intercept = (np.array(to_host(a), np.float64) for a in (head.coef, head.intercept))
        head, report = replace(head, coef=coef, intercept=intercept), model.privacy_report_
        parts = coef, intercept, *(astuple(left) if (left := report.handover) else ())
        if not all(np.isfinite(part).all() for part in parts) or (left and left.scale <= 0):
            raise ValueError("the start is damaged: some of its numbers are out of range")
        return cls(head, report, head_hash(head), declared_columns(model))

    def defaults(self, given: dict[str, Any]) -> dict[str, Any]:
        """An estimator's arguments, with the start's in place of those that it leaves open."""
        head = self.head
        texts = [*head.encoding.schema.texts] if head.encoding else []
        own = {"classes": head.classes, "columns": self.columns, "text": texts or None}
        settings = given | {name: value for name, value in own.items() if given.get(name) is None}
        if head.embedder is not None and (settings["text"] or not texts):
            settings["embedder"] = _same_embedder(head.embedder, given["embedder"])
        return settings

    def seed(self, seed: int | None) -> int | None:
        """With one seed for a whole chain, each fit still has noise of its own."""
        digest = hashlib.sha256(f"{seed}/{self.sha256}".encode()).digest()
        return None if seed is None else int.from_bytes(digest)

    def check(self, survey: Survey) -> None:
        """Refuse rows that the start says nothing about, or protects by another unit."""
        head, form = self.head, survey.form
        if survey.unit != self.report.unit:
            raise ValueError(
                f"the start protects a {self.report.unit} and this fit a {survey.unit}, so their "
                "guarantees would not add up; give groups to both fits, or to neither"
            )
        if survey.multilabel != head.multilabel:
            old, new = ("one label", "several labels")[:: -1 if head.multilabel else 1]
            raise ValueError(f"the start has {old} a row, but y has {new}")
        if max(self._places(survey.classes)) < 0:
            raise ValueError("the start has none of this fit's classes")
        if head.encoding is None:
            names = form["columns"]
            if form.get("kind") != "table" and survey.width != head.width:
                raise ValueError(f"the start has width {head.width}, but X has {survey.width}")
            if form.get("kind") == "table":
                raise ValueError(
                    f"the start takes vectors of width {head.width}, but X is a table, which is "
                    "encoded otherwise; train once without a start, and go on from that model"
                )
            if names and head.feature_names not in (None, names):
                raise ValueError("X must have the start's columns, in the same order")
        elif form.get("kind") not in ("table", "either"):
            raise ValueError(
                f"the start takes a table, but X has vectors of width {survey.width}; if they are "
                "its columns, pass columns={}"
            )
        else:
            _check_schema(head.encoding.schema, schema_in(form))

    def encoding_for(
        self, schema: tables.Schema, declared: dict[tables.Name, Column], strength: float
    ) -> tuple[Encoding | None, float]:
        """Its encoding if a fit of this `strength` should keep it, and the strength behind that."""
        encoding, left = self.head.encoding, self.report.handover
        is_faint = strength < _FAINT * math.sqrt(len(schema.plain))
        if not (encoding and left and is_faint and left.encoded_at > _FAR_STRONGER * strength):
            return None, strength
        is_same = schema == encoding.schema and declared == declarations(self.columns, schema)
        return (encoding, left.encoded_at) if is_same else (None, strength)

    def earlier(self, classes: Array, order: Array, encoding: Encoding | None) -> Earlier | None:
        """None if its few rows passed for vectors, and today's have turned out to be a table's."""
        head, known = self.head, self.report.handover
        if (encoding is None) != (head.encoding is None):
            return None
        left = known or Handover([self.report.mu], 1.0, [0.0], [0.0], 0.0)
        coef, intercept = head.coef, head.intercept
        if head.classes is not None:
            coef, intercept = coef / left.scale, (intercept - left.odds - left.shift) / left.scale
        if encoding is not None and head.encoding is not None:
            coef = _recoded(coef, head.encoding, encoding)
        # The place −1, of a new class, has zeros.
        places, parts = (
            self._places(classes)[np.argsort(order)],
            (intercept, left.strength, left.odds),
        )
        intercept, strength, odds = (np.append(np.resize(a, len(coef)), 0)[places] for a in parts)
        coef = np.pad(coef, ((0, 1), (0, 0)))[places]
        return Earlier(coef, intercept, strength, known is not None, left.scale, odds, head.link)

    def _places(self, classes: Array) -> Array:
        """Each class's row in the start's weights, or −1. A file may give a number as its name."""
        if self.head.classes is None:
            return np.zeros(1, int)
        places = {key: i for i, c in enumerate(self.head.classes.tolist()) for key in (c, str(c))}
        return np.array([places.get(c, places.get(str(c), -1)) for c in classes.tolist()])


def _same_embedder(recorded: Embedder, given: Any) -> Embedder | None:
    own = raw.own_embedder(given)
    if own is None or not hasattr(own, "record_"):
        held = raw.in_place_of(recorded, given)
        return held if own is None or held is None else held.fit()  # which refuses other weights
    records = own.record_, recorded.record_
    by_name = any(isinstance(record, str) for record in records)
    if (
        len({r["sha256"] if isinstance(r, dict) and not by_name else name_of(r) for r in records})
        > 1
    ):
        raise ValueError(
            f"the start's rows were embedded by {name_of(records[1])}, but these by another "
            f"embedder, {name_of(records[0])}, whose vectors would mean nothing to it"
        )
    return own


def _check_schema(old: tables.Schema, new: tables.Schema) -> None:
    """Named columns may come and go."""
    if not (old.is_named and new.is_named) and len(old.names) != len(new.names):
        raise ValueError(f"the start has {len(old.names)} columns, but X has {len(new.names)}")
    before, now = (dict(zip(each.names, each.widths, strict=True)) for each in (old, new))
    if not (shared := [name for name in before if name in now]):
        raise ValueError(f"X has none of the start's columns, such as {old.names[0]!r}")
    for name in shared:
        if before[name] != now[name]:
            raise ValueError(
                f"the column {name!r} has width {before[name] or 1} in the start, but "
                f"{now[name] or 1} in X"
            )


def _recoded(coef: Array, old: Encoding, new: Encoding) -> Array:
    """Weights for `new` rows with the same scores, at every knot and category that `new` has."""
    parts = np.split(coef, np.cumsum([column.size for column in old.columns]), axis=1)
    known = {c.name: (c, part) for c, part in zip(old.columns, parts, strict=False)}
    found, constant = [], parts[-1]
    for column in new.columns:
        own = np.zeros((len(coef), column.size))
        if column.name in known and column.weight:
            before, weights = known[column.name]
            own, level = _carried(weights * before.weight, before, column)
            own, constant = own / column.weight, constant + level / CONSTANT
        found.append(own)
    return np.hstack([*found, constant])


def _carried(weights: Array, old: Column, new: Column) -> tuple[Array, Array]:
    """For columns of weight 1: the new one's weights, and a constant that goes with them."""
    none = np.zeros((len(weights), 1))
    if new.width:
        return weights, none
    ramps, marks, shared = np.split(weights, [old.ramps, old.size - old.shared], axis=1)
    # A category that had no feature of its own may have been in any of the shared ones.
    other = shared.sum(axis=1, keepdims=True) / max(old.shared, 1)
    marks = np.hstack([marks, other.repeat(old.shared, axis=1), none])

    cells = [(knot, 0) for knot in new.knots] + [(math.nan, 0)] * new.empty
    cells += [read_cell(name) for name in new.categories]
    cells += [(math.nan, 2**32 + code) for code in new.hashes]
    numbers = np.array([number for number, _ in cells], np.float64)
    values = marks[:, old.indicator(numbers, np.array([code for _, code in cells], np.uint64))]
    if old.ramps:
        knots = np.array(old.knots)[:, None]
        risen = (np.clip(numbers, knots[:-1], knots[1:]) - knots[:-1]) / np.diff(knots, axis=0)
        values = values + product(ramps, np.nan_to_num(2 * risen - 1)) / math.sqrt(old.ramps)
    at_knots, marked = np.split(values, [len(new.knots)], axis=1)
    level = (at_knots[:, :1] + at_knots[:, -1:]) / 2 if new.ramps else none
    shared = shared if new.shared == old.shared else other.repeat(new.shared, axis=1)
    if new.ramps and new.categories:  # a code has its ramps too
        ramped = np.array([np.interp(numbers[len(new.knots) :], new.knots, v) for v in at_knots])
        marked = marked - np.nan_to_num(ramped - level)
    slopes = np.diff(at_knots) * math.sqrt(new.ramps) / 2
    return np.hstack([slopes, marked - level, shared - level]), level
