"""Two workers embed their own texts."""

import json
import sys
from pathlib import Path

import numpy as np
import torch.distributed as dist

from refimpl import PrivateClassifier
from tests.workers.common import failure, report, table_fit, weights

dist.init_process_group("gloo")
rank, given = dist.get_rank(), json.loads(Path(sys.argv[1], "given.json").read_text())
texts, labels = np.array(given["texts"]), np.array(given["labels"])


def fit(own, embedder=given["embedders"][0]):
    model = PrivateClassifier(
        3, classes=np.unique(labels), random_state=0, steps=4, embedder=embedder
    )
    model.fit(texts[own], labels[own], distributed="torch")
    return weights(model), model.embedder_.record_


half = slice(30 * rank, 30 * rank + 30)
report(
    rank,
    {
        "halves": fit(half),
        "idle": fit(slice(60 * rank)),
        "tables": [
            table_fit(given["embedders"][0], texts, labels, own, distributed="torch")
            for own in (half, slice(60 * rank))
        ],
        "other weights": failure(lambda: fit(half, given["embedders"][rank])),
    },
)
dist.destroy_process_group()
