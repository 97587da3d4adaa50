"""Our training methods as mechanisms to audit, with the row that moves their weights most."""

from contextlib import contextmanager
from unittest import mock

import numpy as np

from refimpl import PrivateClassifier
from refimpl.mechanisms import releases
from refimpl.testing import audit

# Clipped gradients stay long while many rows hold the step down. A solve trusts its noisy matrix
# only when the rows are few.
ROWS = {"newton": 100, "least_squares": 100}


def neighbours(method):
    """Two classes on the first axis, and then one more row, alone on the second."""
    y = np.arange(ROWS.get(method, 2000)) % 2
    x = np.column_stack([2.0 * y - 1, np.zeros(len(y))])
    return (x, y), (np.vstack([x, [0, 1]]), np.append(y, 0))


def lean(model):
    """Towards the extra row. It ignores the weights' scale, which the temperature blurs."""
    normal = model.coef_[0] - model.coef_[1]
    return normal[1] / (np.linalg.norm(normal) or 1)


def audit_method(method, epsilon, runs, confidence=0.95, **settings):
    model = PrivateClassifier(epsilon, 1e-5, classes=[0, 1], method=method, **settings)
    return audit(
        lambda data: model.fit(*data),
        *neighbours(method),
        runs=runs,
        score=lean,
        confidence=confidence,
    )


@contextmanager
def noise_times(factor):
    """Every release gets other noise than its accountant records."""
    make = releases.Draw.make

    def scaled(draw, generator):
        return make(draw._replace(scale=draw.scale * factor), generator)

    with mock.patch.object(releases.Draw, "make", scaled):
        yield
