"""Run with four devices: a codebook's output is sharded as its input, and copies share a draw."""

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding

import refimpl

x = np.random.default_rng(0).normal(size=(40, 4)).astype("float32")


def fitted(seed=0):
    return refimpl.CodebookNoise(2.0, size=30, seed=seed).fit(x)


for kind in (AxisType.Auto, AxisType.Explicit):
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(kind, kind))
    for spec in (jax.P("a"), jax.P("a", "b")):
        rows = jax.device_put(x, NamedSharding(mesh, spec))
        sent = fitted()(rows)
        assert sent.sharding == rows.sharding
        assert (np.asarray(fitted().choose(rows)) == fitted().choose(x)).all()
        with jax.set_mesh(mesh):
            for output in (sent, fitted()(rows), jax.jit(fitted())(rows)):
                assert (np.asarray(output) == fitted()(x)).all()

mapped = jax.shard_map(fitted(None), mesh=mesh, in_specs=jax.P("a"), out_specs=jax.P("a"))
sent = jax.jit(mapped)(jax.device_put(np.tile(x, (2, 1)), NamedSharding(mesh, jax.P("a"))))
assert len({np.asarray(shard.data).tobytes() for shard in sent.addressable_shards}) == 2
