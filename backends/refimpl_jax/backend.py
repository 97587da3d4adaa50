"""What the reference needs to know about JAX."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.extend.core import get_opaque_trace_state
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from refimpl.dispatch import Backend, ProcessGroup, to_host
from refimpl.dispatch.backend import Run
from refimpl_jax import algebra, clipping
from refimpl_jax.compiling import compiled
from refimpl_jax.encoder import encode_rows
from refimpl_jax.placement import MeshPlacement, sharded

# This module may first be imported under a tracer, so ask for the eager state explicitly.
with jax.core.eval_context():
    _EAGER = get_opaque_trace_state()


@contextmanager
def _full_precision() -> Iterator[None]:
    """Both settings are local to the thread. Without x64, float64 would narrow silently."""
    with jax.default_matmul_precision("highest"), jax.enable_x64(True):
        yield


def _to_numpy(x: jax.Array) -> Any:
    elsewhere = not isinstance(x, jax.core.Tracer) and not x.is_fully_addressable
    gather = elsewhere and not x.is_fully_replicated  # which every process must then ask for
    values = process_allgather(x, tiled=True) if gather else np.asarray(x)
    return values.astype(np.float32) if x.dtype == jnp.bfloat16 else values


def _draw_traced(run: Run, arrays: list[jax.Array], scale: jax.Array | None) -> list[jax.Array]:
    # It leans on JAX's internals, so a change in them should break nothing else.
    from refimpl_jax.traced_noise import draw_traced

    return draw_traced(run, arrays, scale)


def _flatten(node: Any) -> tuple[list[Any], Callable[[Any], Any]] | None:
    leaves, structure = jax.tree.flatten(node)
    if len(leaves) == 1 and leaves[0] is node:
        return None
    return leaves, lambda others: jax.tree.unflatten(structure, others)


def _on_accelerator(x: jax.Array) -> bool:
    if isinstance(x, jax.core.Tracer):  # has no device yet
        return jax.default_backend() != "cpu"
    return any(device.platform != "cpu" for device in x.devices())


def _free_memory(x: jax.Array) -> float | None:
    stats = x.addressable_shards[0].device.memory_stats() or {}
    return stats["bytes_limit"] - stats["bytes_in_use"] if "bytes_limit" in stats else None


def _find_device(name: str) -> Any:
    platform, _, index = name.partition(":")
    try:
        return jax.local_devices(backend=platform)[int(index or 0)]
    except (RuntimeError, IndexError, ValueError) as error:
        raise ValueError(f"the device {name!r} is not available here") from error


@compiled
def _integer_product(a: jax.Array, b: jax.Array, kept: jax.Array | None = None) -> jax.Array:
    a = a if kept is None else a * kept
    return jnp.matmul(a, b, precision="default", preferred_element_type=jnp.int32)


def _process_group(rows: Any = None) -> ProcessGroup:
    """The processes of `jax.distributed`."""
    if not jax.distributed.is_initialized():
        raise ValueError("JAX has no workers; call jax.distributed.initialize() first")
    firsts = [jax.local_devices(process)[0] for process in range(jax.process_count())]
    mesh = Mesh(np.array(firsts), ("workers",))
    by_worker = NamedSharding(mesh, PartitionSpec("workers"))
    add = jax.jit(_sum_stack, out_shardings=NamedSharding(mesh, PartitionSpec()))

    def all_sum(values: Any) -> Any:
        is_own = isinstance(values, jax.Array)
        with jax.enable_x64(True), jax.set_mesh(None):
            values = values if is_own else to_host(values)
            own = jax.device_put(values[None], jax.local_devices()[0])
            shape = (len(firsts), *values.shape)
            stack = jax.make_array_from_single_device_arrays(shape, by_worker, [own])
            try:
                total = add(stack).addressable_data(0).block_until_ready()
                return total if is_own else np.asarray(total)
            except ValueError as error:  # how XLA reports some broken connections
                raise RuntimeError(str(error)) from error

    return ProcessGroup(jax.process_index(), jax.process_count(), all_sum)


def _sum_stack(stack: jax.Array) -> jax.Array:
    return stack.sum(axis=0, dtype=stack.dtype)


BACKEND = Backend(
    name="jax",
    xp=jnp,
    kernels={
        **algebra.KERNELS,
        "clip_examples": clipping.clip_examples,
        "encode_rows": encode_rows,
        "integer_product": _integer_product,
    },
    compile=compiled,
    clip_rows=clipping.clip_rows,
    describe=lambda x: f"jax {jax.__version__} ({next(iter(x.devices())).device_kind})",
    shares_cpu_kernels=lambda x: not _on_accelerator(x),
    full_precision=_full_precision,
    to_numpy=_to_numpy,
    tracing=lambda: get_opaque_trace_state() != _EAGER,
    is_traced=lambda x: isinstance(x, jax.core.Tracer),
    draw_traced=_draw_traced,
    flatten=_flatten,
    on_accelerator=_on_accelerator,
    free_memory=_free_memory,
    find_device=_find_device,
    with_float64=lambda: jax.enable_x64(True),
    default_device=jax.default_device,
    placement=MeshPlacement(),
    sharded=sharded,
    process_group=_process_group,
)
