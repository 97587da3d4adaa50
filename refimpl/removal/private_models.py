"""Fitting a private model on a store's rows, and entering it in the ledger."""

import hashlib
import secrets
from dataclasses import replace
from typing import Any

from sklearn.base import clone, is_classifier

from refimpl.accounting.budget import StoreBudget
from refimpl.inputs.ids import aliases
from refimpl.inputs.raw import in_place_of
from refimpl.linear.estimator import check_settings, file_columns, head_of
from refimpl.removal import matrix
from refimpl.removal.certificate import (
    PrivateModel,
    head_hash,
)
from refimpl.removal.ledger import PendingEntry, private_models
from refimpl.removal.provenance import Provenance
from refimpl.removal.retained import RemovalState
from refimpl.removal.updates import records_of


def clone_for(estimator: Any, model: Any, state: RemovalState) -> Any:
    """A clone, so that nobody holds the fitted model before the ledger does.

    `PrivateClassifier` lies above this folder, so it is known here by its settings alone.
    """
    is_private = not isinstance(estimator, type) and all(
        hasattr(estimator, n) for n in ("budget", "unit")
    )
    if not (is_private and is_classifier(estimator)):
        raise TypeError(f"the estimator must be a PrivateClassifier, not {estimator!r:.80}")
    check_settings(estimator)
    if estimator.budget is None and any(entry.budgeted for entry in private_models(state.ledger)):
        raise ValueError(
            "earlier private models of this store were paid from a budget, which would not "
            "know of this one; name the budget, with --budget or budget="
        )
    private = clone(estimator)
    if (head := head_of(model)).embedder is not None:
        private.embedder = in_place_of(head.embedder, private.embedder)
    if head.encoding is not None:
        private.columns = {**(model.columns or {}), **(private.columns or {})}
        private.text = [*head.encoding.schema.texts] or None
    if private.classes is None and model.removal_report_.classes_public:
        private.classes = model.classes_
    if private.unit is None and state.numbered:
        private.unit = "row"
    if (seed := private.random_state) is not None:
        # Two models with the same noise would cancel it, for someone who has no seed.
        digest = hashlib.sha256(f"{seed} {len(state.ledger)}".encode()).digest()
        private.random_state = int.from_bytes(digest[:16])
    return private


def fit_and_enter(
    pending: PendingEntry, private: Any, model: Any, state: RemovalState, public: Any, start: Any
) -> dict[str, Any]:
    """Fit `private` with the people as its groups, and return the store's next attributes.

    Its budget also pays for any earlier model.
    """
    rows, by_row, built_on = state.rows.compact(), private.unit == "row", _number_of(start, state)
    if by_row and rows.groups:
        raise ValueError("this store has groups, which the unit 'row' would not protect")
    if by_row and (len(set(rows.ids)) < len(rows.ids) or aliases(rows.live_ids())):
        raise ValueError("an id has several rows, so the unit 'row' would not protect it")
    if (budget := private.budget) is not None:
        private.budget = StoreBudget(budget, private_models(state.ledger))
    encoding = head_of(model).encoding
    x = rows.x if encoding is None else matrix.table_of(rows.cells, encoding.schema)
    if encoding is not None and start is not None:
        private.columns = {**(start.columns or {}), **private.columns}
    people = None if by_row else rows.names("group")
    private.fit(x, model.classes_[rows.labels], people, public=public, start=start)
    if hasattr(model, "feature_names_in_"):
        private.feature_names_in_ = model.feature_names_in_
    columns = [pair for pair in file_columns(model).items() if pair[0] != "ignored"]
    roles = {} if rows.groups else {"id": "group"}
    file_columns(private).update({roles.get(role, role): name for role, name in columns})
    head, report = head_of(private), private.privacy_report_
    entry = PrivateModel(
        number=len(state.ledger),
        time=pending.time,
        weights_sha256=head_hash(head),
        epsilon=report.epsilon,
        delta=report.delta,
        mu=report.mu,
        seeded=report.seeded,
        classes_public=report.classes_public,
        budgeted=budget is not None,
        start=built_on,
    )
    if budget is not None:
        private.budget.paid_for(entry)
        private.budget = budget
    # An export shows this certificate, and the hash of the one before. If it repeated all that
    # one's secrets, that hash would confirm a guess at its ids. So the rows' hash gets a new key.
    state = replace(state, secret=secrets.token_bytes(32))
    draft = replace(
        state.ledger[-1],
        rows_sha256=state.rows.commitment(state.secret),
        private_models=(entry,),
        private_epsilon=None,
    )
    records = records_of(draft, pending, model.removal_report_, state)
    if pending.signing_key is not None:
        ledger = records["_state"].ledger
        private.provenance_ = Provenance.of(head, report, ledger, pending.signing_key)
    return records


def _number_of(start: Any, state: RemovalState) -> int | None:
    """Of the ledger's entry for this private model."""
    if start is None:
        return None
    if not hasattr(start, "privacy_report_"):
        raise TypeError(f"start must be a fitted private model, not {start!r:.80}")
    sha256 = head_hash(head_of(start))
    for model in private_models(state.ledger):
        if model.weights_sha256 == sha256:
            return model.number
    raise ValueError(
        "the start is not a private model of this store's ledger, so no certificate could say whom "
        "it has seen; start from one that this store trained, or from none"
    )
