"""What each worker runs. `fit(model, x, y, groups)` is handed everyone's rows, and shares them."""

import json
import sys
from functools import partial
from pathlib import Path

import numpy as np

from property_tests.releases import watching
from refimpl import BudgetExceededError, PrivateClassifier, PrivateRegressor
from refimpl.dispatch import to_host

NOISE_WIDTH = 20_000


def data():
    """Each person's rows lie far apart, and so on different workers."""
    rng = np.random.default_rng(0)
    y = np.sort(rng.integers(3, size=600))
    x = rng.normal(size=(3, 8))[y] + rng.normal(size=(600, 8))
    return x.astype(np.float32), y, np.arange(600) % 250


def model(method="auto", **settings):
    shared = {"classes": range(3), "method": method, "random_state": 0, "steps": 3}
    return PrivateClassifier(30, **shared | settings)  # at which "auto" whitens


def weights(fitted):
    return np.column_stack([to_host(fitted.coef_), to_host(fitted.intercept_)]).tolist()


def regression(fit):
    x, y, groups = data()
    return fit(PrivateRegressor(30, random_state=0), x, y + 1e9, groups).predict(x[::50]).tolist()


def going_on(fit):
    """Each worker goes on from its own copy of the first model."""
    x, y, groups = data()
    first = fit(model(), x, y, groups)
    second = model()
    second.fit = partial(second.fit, start=first)
    return weights(fit(second, x, y, groups))


def table_fit(embedder, texts, labels, own=slice(None), **options):
    """Each person's rows lie in both halves."""
    numbers = np.arange(len(texts))
    table = {"body": np.array(texts), "debt": 3.0**numbers, "plan": np.array(labels)}
    fitted = model(classes=np.unique(labels), embedder=embedder, text="body")
    rows = {name: column[own] for name, column in table.items()}
    fitted.fit(rows, np.array(labels)[own], numbers[own] % 25, **options)
    return [weights(fitted), fitted.encoding_.to_json()]


def noise_over_scale(fit):
    """Rows of zeros have a sum of zeros, so the release of their mean is the noise itself."""
    estimator = model("adam", random_state=None, steps=1)
    with watching() as seen:
        fit(estimator, np.zeros((12, NOISE_WIDTH), np.float32), np.arange(12) % 3, np.arange(12))
    scale = next(r.scale for r in estimator.privacy_report_.releases if r.name == "mean")
    mean = next(each.output for each in seen if each.name == "mean")
    return float(np.sqrt(np.mean(to_host(mean) ** 2)) / scale)


def failure(work):
    try:
        work()
    except (ValueError, ConnectionError, BudgetExceededError) as error:
        return str(error)


def report(rank, results):
    Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(results))
