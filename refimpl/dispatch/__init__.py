"""The choice of backend, and the kernels that a backend may replace."""

from refimpl.dispatch.backend import Array, Backend, Placement, Sharded
from refimpl.dispatch.choice import (
    BACKEND_NAMES,
    KERNELS,
    backend_of,
    choose_backend,
    compiled,
    imported_backends,
    kernel,
    load_backend,
    show_backends,
    tracing_backend,
    uncompiled,
    use_backend,
)
from refimpl.dispatch.operations import (
    beside,
    computing,
    concat,
    constant,
    detach,
    give_back,
    hand_over,
    is_traced,
    keep_layout,
    known_backend,
    map_vectors,
    one_draw,
    result_dtype,
    runner_of,
    sharding_of,
    to_host,
    under_tracer,
    unsplit,
    with_float64,
    working_dtype,
)
from refimpl.dispatch.process_group import ProcessGroup
