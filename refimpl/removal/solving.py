"""From a model's retained rows to its weights before the noise, by either mechanism."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
from array_api_compat import array_namespace
from scipy.sparse import issparse

from refimpl import dispatch
from refimpl.algorithms import descent_to_delete, guo
from refimpl.algorithms.descent_to_delete import (
    Objective,
    Solution,
    is_warm,
    solve_cold,
    solve_warm,
)
from refimpl.dispatch import Array, Backend, constant, hand_over, runner_of, sharding_of
from refimpl.dispatch.uploads import without_mesh
from refimpl.inputs.sparse import is_wide
from refimpl.mechanisms.keys import NoiseKey
from refimpl.removal import usefulness
from refimpl.removal.certificate import Guarantee
from refimpl.removal.retained import Retained
from refimpl_common import memory
from refimpl_common.removal import layout, sparse
from refimpl_common.removal import solver as tuned


@dataclass(frozen=True)
class Solved:
    """What a request leaves for the next. It depends on forgotten rows: never save it."""

    objective: Objective
    model: Solution | guo.Trained
    columns: Array = None
    """As `objective_on` gives them."""

    @property
    def w(self) -> Array:
        """Before `descent_to_delete` adds its noise."""
        return sparse.widened(self.model.w, self.columns)

    def prepared(self) -> "Solved":
        """Ready for many removals."""
        if isinstance(self.model, Solution) and self.model.expires:
            with layout.on_threads(self.objective):
                return replace(self, model=tuned.prepared(self.model, self.objective))
        return self


@contextmanager
def computing(like: Array, name: str | None) -> Iterator[Backend]:
    """The backend of that name, or else that of `like`, at full precision.

    As in a private fit, NumPy stands in for any that would compute in the CPU's memory.
    """
    # The solver's state outlives the call, and the next may have another mesh set.
    with (
        dispatch.computing(like, name) as backend,
        without_mesh(like),
        backend.placement.without_mesh(),
    ):
        yield runner_of(backend, _beside(like, backend))


def solve_request(
    backend: Backend,
    like: Array,
    rows: Retained,
    guarantee: Guarantee,
    class_weights: Array,
    key: NoiseKey,
    *,
    number: int,
    classes: int,
    start: Callable[[], Array],
    solver: Solved | None = None,
    removed: Array = None,
) -> tuple[Solved, Retained]:
    """The solve of the ledger's entry `number`, and the rows as it numbers them.

    `solver` is the last entry's, if it is still in memory, and `removed` holds an erasure's
    positions. `start` gives the last certified weights or zeros: any others could hold a trace of a
    forgotten row.
    """
    erases = removed is not None
    if solver is not None and array_namespace(solver.model.w) is not backend.xp:
        solver = None  # the model has been moved to another library, which counts as a load
    cache = solver and solver.model
    if solver and isinstance(cache, guo.Trained) and erases and classes == cache.w.shape[0]:
        rest, gone = layout.split(solver.objective, removed)
        terms = guarantee.sigma, _limit(guarantee), key
        return Solved(rest, guo.forget(_one_vs_rest(rest), _one_vs_rest(gone), cache, *terms)), rows
    if solver and isinstance(cache, Solution) and is_warm(cache, number, erases, classes):
        assert guarantee.radius is not None
        rest, gone = layout.split(solver.objective, removed)
        with layout.on_threads(rest):
            cache = tuned.before_removal(cache, rest, gone, removed)
            solution = solve_warm(rest, gone, cache, guarantee.radius)
        return Solved(rest, solution, solver.columns), rows
    rows = rows if rows.live.all() else rows.compact()
    is_fit = not (w := start()).any()
    objective, w, columns = objective_on(backend, like, rows, w, guarantee, class_weights)
    w = w if columns is None else w.compress(columns, axis=1)
    if guarantee.radius is None:
        trained = guo.fit(_one_vs_rest(objective), w, guarantee.sigma, _limit(guarantee), key)
        return Solved(objective, trained), rows
    objective = replace(objective, lasts=is_fit)
    with layout.on_threads(objective):
        solution = solve_cold(objective, w, guarantee.radius, number, erases, loaded=solver is None)
    return Solved(objective, solution, columns), rows


def objective_on(
    backend: Backend, like: Array, rows: Retained, w: Array, guarantee: Guarantee, c: Array
) -> tuple[Objective, Array, Array]:
    """F on compact rows with the class weights `c`, and the host's `w`, on `backend` by `like`.

    For wide sparse rows, F is of the weights in a mask of columns, which comes last. No row has an
    entry in any other, so the optimum there is zero, and zeros there add nothing to the gradient.
    """
    x, loss, classes = rows.x, guarantee.loss, len(w)
    may_sum = guarantee.radius is not None and not is_wide(x)
    if guarantee.radius is not None and sparse.pays(x, backend):
        _require_bytes(x, classes, sparse.needed(x, classes) + usefulness.needed(x, classes))
        parts, columns = sparse.parts_of(x, rows.labels, classes)
        return (
            Objective(parts, x.shape[0], loss, guarantee.l2_reg, c, map=layout.spread),
            w,
            columns,
        )
    require_room(x, classes, guarantee)
    beside = _beside(like, backend)
    objective = layout.objective_of(x, rows.labels, beside, loss, guarantee.l2_reg, classes, c)
    if may_sum and layout.keeps_sums(loss, x.shape[0], w.shape[1], classes):
        sums = [objective.sums_of(part, classes) for part in objective.parts]
        objective = replace(objective, sums=sums)
    return objective, constant(w, beside, backend.xp.float64), None


def noise_in(
    objective: Objective, w: Array, guarantee: Guarantee, rounding: float, columns: Array = None
) -> tuple[str, Array, float]:
    """Of published weights: in what their noise shows, an estimate of it, and that one's error."""
    if guarantee.radius is None:
        found = guo.noise_in(_one_vs_rest(objective), w, _limit(guarantee), rounding)
        return "the gradient's norm", *found
    own = w if columns is None else w.compress(columns, axis=1)
    with layout.on_threads(objective):
        noise, error = descent_to_delete.noise_in(objective, own, guarantee.radius, rounding)
    if columns is not None:
        noise = np.hstack([noise, w[:, ~columns]])
    return "the weights' distance from the optimum", noise, error


def require_room(x: Array, classes: int, guarantee: Guarantee) -> None:
    """Refuse host rows whose dense solve cannot fit. What only saves time needs no room."""
    rows, width, loss = x.shape[0], x.shape[1] + 1, guarantee.loss
    part = layout.part_rows(loss, rows, width, classes)
    itemsize = np.result_type(x.dtype, np.float32).itemsize
    held = rows * ((1 if issparse(x) else 2) * itemsize * width + 300)
    work = 100 * width * classes + part * (16 * width + 80 * classes)
    if guarantee.radius is None:
        work += 32 * width**2 + rows * (16 * width + 40 * classes)
    elif layout.keeps_sums(loss, rows, width, classes):
        work += 8 * width * (width + classes) * (rows // part + 5)
    elif loss == "logistic":
        work += 40 * classes**2 + 48 * rows * classes * (layout.LOGIT_COST * classes <= width)
    _require_bytes(x, classes, held + max(work, usefulness.needed(x, classes)))


def _beside(like: Array, backend: Backend) -> Array:
    """A small array of `backend`, on the one device that the solver uses."""
    if (sharded := sharding_of(like)) is not None:
        _, like = sharded.shards()[0]
    return hand_over(like[:1, :1], backend)


def _require_bytes(x: Array, classes: int, size: float) -> None:
    (rows, width), kind = x.shape, "sparse rows" if issparse(x) else "rows"
    memory.require_room(
        size,
        None,
        f"a removable model of {rows:,} {kind} at width {width:,} with {classes:,} classes",
        "use fewer or narrower rows, or fewer classes",
    )


def _one_vs_rest(objective: Objective) -> guo.OneVsRest:
    """The same rows, as whole arrays."""
    xp, parts = array_namespace(objective.parts[0].x), objective.parts
    x = xp.astype(xp.concat([part.x for part in parts]), xp.float64, copy=False)
    labels, c = xp.concat([part.labels for part in parts]), objective.class_weights
    c = xp.ones_like(x[:, 0]) if c is None else xp.take(c, labels)
    return guo.OneVsRest(x, labels, c, objective.count, objective.loss, objective.l2_reg)


def _limit(guarantee: Guarantee) -> float:
    return guo.gradient_limit(guarantee.sigma, guarantee.epsilon, guarantee.delta)
