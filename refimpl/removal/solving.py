"""From a model's retained rows to a solver on its backend."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from refimpl.dispatch import (
    Array,
    Backend,
    backend_of,
    choose_backend,
    constant,
    hand_over,
    sharding_of,
)
from refimpl.removal.blocks import block_rows, into_blocks
from refimpl.removal.certificate import Guarantee
from refimpl.removal.objective import Objective
from refimpl.removal.retained import Retained


@contextmanager
def computing(like: Array, name: str | None) -> Iterator[Backend]:
    """The backend of that name, or else that of `like`, at full precision."""
    backend = choose_backend(like, name)
    with ExitStack() as stack:
        for each in (backend, backend_of(like)):
            stack.enter_context(each.full_precision())
            # The solver's state outlives the call, and the next may have another mesh set.
            stack.enter_context(each.placement.without_mesh())
        yield backend


def objective_on(
    backend: Backend,
    like: Array,
    rows: Retained,
    w: Array,
    guarantee: Guarantee,
    class_weights: Array,
) -> tuple[Objective, Array]:
    """F on compact rows, and the weights, on `backend` and beside `like`."""
    if (sharded := sharding_of(like)) is not None:  # the solver runs on one device
        _, like = sharded.shards()[0]
    beside = hand_over(like[:1, :1], backend)
    size = block_rows(rows.x.shape, guarantee.loss, backend.on_accelerator(beside), len(w))
    blocks = into_blocks(rows.x, rows.labels, size, beside)
    c = None if class_weights is None else constant(class_weights, beside, backend.xp.float64)
    objective = Objective(blocks, rows.count, guarantee.loss, guarantee.l2_reg, class_weights=c)
    return objective, constant(w, beside, backend.xp.float64)
