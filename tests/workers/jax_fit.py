"""Four devices: in one process, or in two if `RANK` is set."""

import os
import sys

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from refimpl import Budget
from refimpl.dispatch import to_host
from tests.workers.common import data, failure, model, noise_over_scale, report, weights

alone = "RANK" not in os.environ
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4 if alone else 2)
if not alone:
    address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    jax.distributed.initialize(address, 2, int(os.environ["RANK"]))
mesh = jax.make_mesh((2, 2), ("a", "b"))
BY_ROWS = P(("a", "b"))


def sharded(values, spec=BY_ROWS):
    return jax.make_array_from_callback(values.shape, NamedSharding(mesh, spec), values.__getitem__)


def fit(estimator, x, y, groups, spec=BY_ROWS):
    return estimator.fit(sharded(x, spec), sharded(y), groups)


x, y, people = data()
fitted = fit(model(budget=Budget.open(f"{sys.argv[1]}/budget")), *data())
probabilities = fitted.predict_proba(sharded(x))
with jax.set_mesh(mesh):
    replicas = fit(model(), *data(), spec=P("a", "b"))
    predictions = fitted.predict(sharded(x))
results = {
    "auto": weights(fitted),
    "replicas": weights(replicas),
    "noise": noise_over_scale(fit),
    "devices": [len(a.sharding.device_set) for a in (fitted.coef_, probabilities, predictions)],
    "probabilities": to_host(probabilities).tolist(),
    "accuracy": [fitted.score(sharded(x), y), float(np.mean(to_host(predictions) == y))],
    "bad row": failure(
        lambda: fit(model(), np.tile(np.vstack([x[1:], x[:1] * np.nan]), 128), y, people)
    ),
}
if alone:
    results["newton"] = weights(fit(model("newton"), *data()))
else:
    own = [[column[jax.process_index() :: 2] for column in data()]]
    results["streamed"] = weights(model(backend="jax").fit(own, distributed="jax"))
report(jax.process_index(), results)
