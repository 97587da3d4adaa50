"""Carrying out an admitted request: new weights, and the ledger's next entry.

Nothing here changes the removable model. Its next attributes are returned, to be set at once.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from array_api_compat import array_namespace

from refimpl.dispatch import Array, give_back, result_dtype, to_host
from refimpl.dispatch.devices import replicated
from refimpl.mechanisms.keys import NoiseKey
from refimpl.removal import publication, usefulness
from refimpl.removal.certificate import (
    Certificate,
    VerificationError,
    guarantee_of,
)
from refimpl.removal.ledger import PendingEntry, entered, proof_of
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
    records = records_of(draft, pending, report, state)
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


def records_of(
    draft: Certificate, pending: PendingEntry, report: RemovalReport, state: RemovalState
) -> dict[str, Any]:
    entries = entered(state.ledger, draft, pending)
    report = replace(report, certificate_sha256=entries[-1].sha256, proof=proof_of(entries))
    return {"removal_report_": report, "_state": replace(state, ledger=entries)}
