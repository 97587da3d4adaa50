"""Started without torchrun, which would stop the survivors of a lost worker at once."""

import os
import signal
import sys
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

from refimpl import Budget, limits
from refimpl.algorithms import METHODS
from refimpl.training.checkpoint import Checkpoint
from tests.workers.common import (
    data,
    failure,
    going_on,
    model,
    noise_over_scale,
    regression,
    report,
    weights,
)

dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()


def share(*columns):
    """Shards of unequal size."""
    edges = [len(columns[0]) * i**2 // size**2 for i in range(size + 1)]
    return [column[edges[rank] : edges[rank + 1]].copy() for column in columns]


def fit(estimator, *columns, **options):
    x, *rest = share(*columns)
    return estimator.fit(torch.asarray(x), *rest, distributed="torch", **options)


def idle_fit(estimator, *columns):
    return estimator.fit(*(c[: 600 * (rank == 1)] for c in columns), distributed="torch")


def stopping_source(passes):
    left = iter(range(passes))

    def source():
        if rank == 1 and next(left, None) is None:
            raise ValueError("the disk is gone")
        return [share(*data())]

    return source


def resumed(budget, folder):
    estimator = model(budget=budget, backend="torch")
    options = {"checkpoint": f"{sys.argv[1]}/{folder}"}
    with mock.patch.object(limits, "memory", return_value=1e5):  # so that each step reads the rows
        error = failure(lambda: estimator.fit(stopping_source(5), distributed="torch", **options))
    return error, weights(fit(estimator, *data(), **options))


def hashed_ids():
    """Worker 0 has them as int64, and the others as uint64 or as Python's integers."""
    x, y, ids = share(*data()[:2], data()[2] + 2**62)
    ids = [ids, ids.astype(np.uint64), ids.tolist()][rank]
    return weights(model().fit(torch.asarray(x), y, ids, distributed="torch"))


def full_disk():
    with mock.patch.object(Checkpoint, "record", side_effect=ValueError("the disk is full")):
        return failure(lambda: fit(model(), *data(), checkpoint=f"{sys.argv[1]}/full"))


def lost():
    """The last of all, since worker 1 does not survive it."""
    passes, estimator = iter(range(3)), model()

    def source():
        if next(passes, None) is None and rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return [share(*data())]

    error = failure(lambda: estimator.fit(source, distributed="torch"))
    return error, hasattr(estimator, "coef_")


def unlike():
    with mock.patch("refimpl_common.rows.host_libraries", return_value=f"BLAS {rank}"):
        return failure(lambda: fit(model(), *data()))


x, y, people = data()
shared = Budget.open(f"{sys.argv[1]}/budget")
report(
    rank,
    {
        **{method: weights(fit(model(method), *data())) for method in METHODS},
        "noise": noise_over_scale(fit),
        "unseeded": weights(fit(model(random_state=None), *data())),
        "classes": weights(fit(model(classes="from_labels"), *data())),
        "idle": weights(idle_fit(model(backend="torch"), *data())),
        "regression": regression(fit),
        "idle regression": regression(idle_fit),
        "going on": going_on(fit),
        "idle going on": going_on(idle_fit),
        "hashed ids": hashed_ids(),
        "resumed": resumed(Budget(30, 1e-5), "checkpoint"),
        "from a file": resumed(shared, "paid"),
        "file spent": failure(lambda: fit(model(budget=shared), *data())),
        "file unseen": failure(lambda: fit(model(budget=shared if rank else None), *data())),
        "unlike": unlike(),
        "full disk": full_disk(),
        "same rows": failure(lambda: model().fit(*data(), distributed="torch")),
        "settings": failure(lambda: fit(model(steps=1 + rank), *data())),
        "width": failure(lambda: fit(model(), x[:, rank:], y)),
        "bad row": failure(
            lambda: fit(model(), np.tile(np.vstack([x[1:], x[:1] * np.nan]), 128), y)
        ),
    },
)
report(f"lost {rank}", lost())
os._exit(0)  # gloo's threads may abort an ordinary exit once their peer is gone
