"""Carrying out an admitted request: new weights or a private model, and the ledger's next entry.

Nothing here changes the removable model. Its next attributes are returned, to be set at once.
"""

import hashlib
import secrets
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from array_api_compat import array_namespace
from sklearn.base import clone, is_classifier

from refimpl.accounting.budget import StoreBudget
from refimpl.dispatch import Array, give_back, result_dtype, to_host
from refimpl.dispatch.devices import replicated
from refimpl.inputs.ids import aliases
from refimpl.inputs.raw import in_place_of
from refimpl.linear.head import check_settings, file_columns, head_of
from refimpl.mechanisms.keys import NoiseKey
from refimpl.removal import matrix, publication, usefulness
from refimpl.removal.certificate import (
    Certificate,
    PrivateModel,
    VerificationError,
    guarantee_of,
)
from refimpl.removal.ledger import PendingEntry, entered, private_models, proof_of
from refimpl.removal.provenance import Provenance, private_hash
from refimpl.removal.retained import RemovalReport, RemovalState
from refimpl.removal.settings import fitted_weights, weight_vector
from refimpl.removal.solving import computing, objective_on, solve_request

# An erasure is never refused for the model's accuracy.
_USEFULNESS = {"fit": usefulness.check_fit, "add": usefulness.check_grown}


def new_weights(
    pending: PendingEntry,
    report: RemovalReport,
    state: RemovalState,
    classes: Array,
    key: NoiseKey,
    like: Array,
    backend_name: str | None,
    reading: list[str],
    *,
    start: Callable[[Array], Array] = lambda zeros: zeros,
    solver: Any = None,
    removed: Array = None,
) -> dict[str, Any]:
    """Solve on the rows of `state`, add the noise, and certify weights of the type of `like`.

    `reading` is from `hashed_with`. `solve_request` describes the last three arguments.
    """
    guarantee, c = report.guarantee, weight_vector(report.class_weight, classes)
    dtype, shape = result_dtype(like), (len(classes), state.rows.x.shape[1] + 1)
    finfo = array_namespace(like).finfo(dtype)

    def to_weights(w: Array) -> list[Array]:
        # Adding 0 copies. A view would keep, and pickle, the array behind it.
        parts = (give_back(part + 0, like, dtype) for part in (w[:, :-1], w[:, -1]))
        return [replicated(part, like) for part in parts]

    with computing(like, backend_name) as backend:
        solver, rows = solve_request(
            backend,
            like,
            state.rows,
            guarantee,
            c,
            key,
            number=len(state.ledger),
            classes=len(classes),
            start=lambda: start(np.zeros(shape)),
            solver=solver,
            removed=removed,
        )
        if check := _USEFULNESS.get(pending.action):
            check(guarantee, rows.x, rows.labels, to_host(solver.w), c)
        if pending.action == "fit":
            solver = solver.prepared()
        (coef, intercept), draft, secret, salt = publication.publish(
            guarantee,
            solver.w,
            key,
            finfo=finfo,
            names=classes.tolist() + reading,
            to_weights=to_weights,
            hash_rows=rows.commitment,
            class_weight=report.class_weight,
        )
    state = replace(state, rows=rows, secret=secret, dtype_eps=float(finfo.eps))
    report = replace(report, guarantee=guarantee_of(draft), salt=salt)
    records = _records(draft, pending, report, state)
    return {"coef_": coef, "intercept_": intercept, "_solver": solver, **records}


def solve_again(
    state: RemovalState, classes: Array, w: Array, like: Array, backend_name: str | None
) -> None:
    """Raise unless the published `w` could come from these rows. The caller checks the hashes."""
    last = state.ledger[-1]
    if last.class_weight != fitted_weights(state.ledger, classes):
        raise VerificationError("the last certificate has other terms than the fit")
    c = weight_vector(last.class_weight, classes)
    with computing(like, backend_name) as backend:
        objective, w, columns = objective_on(backend, like, state.rows.compact(), w, last, c)
        rounding = publication.rounding_bound([w], state.dtype_eps)
        publication.verify(last, {}, objective, w, rounding, columns)


def private_clone(estimator: Any, model: Any, state: RemovalState) -> Any:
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


def new_private_model(
    pending: PendingEntry, private: Any, model: Any, state: RemovalState, public: Any, start: Any
) -> dict[str, Any]:
    """Fit `private` with the people as its groups. Its budget also pays for any earlier model."""
    rows, by_row, built_on = state.rows.compact(), private.unit == "row", _number_of(start, state)
    if by_row and rows.groups:
        raise ValueError("this store has groups, which the unit 'row' would not protect")
    if by_row and (len(set(rows.ids)) < len(rows.ids) or aliases(rows.live_ids())):
        raise ValueError("an id has several rows, so the unit 'row' would not protect it")
    if (budget := private.budget) is not None:
        private.budget = StoreBudget(budget, private_models(state.ledger))
    encoding, more = head_of(model).encoding, {} if start is None else {"start": start}
    x = rows.x if encoding is None else matrix.table_of(rows.cells, encoding.schema)
    if encoding is not None and start is not None:
        private.columns = {**(start.columns or {}), **private.columns}
    people = None if by_row else rows.names("group")
    private.fit(x, model.classes_[rows.labels], people, public=public, **more)
    if hasattr(model, "feature_names_in_"):
        private.feature_names_in_ = model.feature_names_in_
    columns = [pair for pair in file_columns(model).items() if pair[0] != "ignored"]
    roles = {} if rows.groups else {"id": "group"}
    file_columns(private).update({roles.get(role, role): name for role, name in columns})
    report = private.privacy_report_
    entry = PrivateModel(
        number=len(state.ledger),
        time=pending.time,
        weights_sha256=private_hash(private),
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
    records = _records(draft, pending, model.removal_report_, state)
    if pending.signing_key is not None:
        private.provenance_ = Provenance.of(private, records["_state"].ledger, pending.signing_key)
    return records


def _number_of(start: Any, state: RemovalState) -> int | None:
    """Of the ledger's entry for this private model."""
    if start is None:
        return None
    if not hasattr(start, "privacy_report_"):
        raise TypeError(f"start must be a fitted private model, not {start!r:.80}")
    sha256 = private_hash(start)
    for model in private_models(state.ledger):
        if model.weights_sha256 == sha256:
            return model.number
    raise ValueError(
        "the start is not a private model of this store's ledger, so no certificate could say whom "
        "it has seen; start from one that this store trained, or from none"
    )


def _records(
    draft: Certificate, pending: PendingEntry, report: RemovalReport, state: RemovalState
) -> dict[str, Any]:
    entries = entered(state.ledger, draft, pending)
    report = replace(report, certificate_sha256=entries[-1].sha256, proof=proof_of(entries))
    return {"removal_report_": report, "_state": replace(state, ledger=entries)}
