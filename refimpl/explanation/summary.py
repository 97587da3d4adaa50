"""`explain`: finding which kind of guarantee a model or a file has."""

import os
from pathlib import Path
from typing import Any

from refimpl.encoder import CodebookNoise, PrivacyEncoder
from refimpl.explanation import local, private, removal
from refimpl.explanation.wording import Explanation
from refimpl.io import onnx
from refimpl.io.saved import is_onnx, load
from refimpl.linear.estimator import head_of
from refimpl.removal import RemovableClassifier
from refimpl.removal.certified_model import last_certificate
from refimpl.training.estimator import PrivateModel
from refimpl.training.report import PrivacyReport


def explain(model: Any) -> str:
    """Say in plain words what a model is, who is protected, how strongly, and what is not covered.

    The text names no id, so it can be passed on. It says only what the model records. A removable
    model whose hashes do not hold raises `VerificationError`.

    Parameters
    ----------
    model
        A fitted model, encoder or codebook. Or the path of its file, its store or its ONNX
        export.

    Examples
    --------
    >>> import refimpl
    >>> model = refimpl.PrivateClassifier(1.0, classes=[0, 1]).fit([[1, 0], [0, 1]], [0, 1])
    >>> print(refimpl.explain(model))
    What this is
      - A classifier that was trained with differential privacy: ...
    How strongly
      - The guarantee is epsilon = 1 with delta = 1e-05. ...
    """
    return str(explanation_of(model))


def explanation_of(model: Any) -> Explanation:
    """The parts of `explain`'s text, and its figures."""
    if isinstance(model, str | os.PathLike):
        model = onnx.read_metadata(Path(model)) if is_onnx(Path(model)) else load(model)
    if isinstance(model, onnx.Metadata):
        if isinstance(model.report, PrivacyReport):
            return private.explain(model.report, {"embedder": model.embedder or ""})
        return removal.explain(model.report, (), model.guarantee.get("seeded"), model.embedder)
    if isinstance(model, PrivacyEncoder):
        return local.explain_encoder(model.trained_for)
    if isinstance(model, CodebookNoise):
        if not hasattr(model, "built_for_"):
            raise ValueError("this codebook has no codewords yet; call fit first")
        return local.explain_codebook(model)
    if isinstance(model, PrivateModel):
        reading = head_of(model).reading  # first, since it refuses a model that is not fitted
        return private.explain(
            model.privacy_report_, reading, model.encoding_ is not None, model.provenance_
        )
    if not isinstance(model, RemovableClassifier):
        raise TypeError(f"explain takes a refimpl model or its file, not a {type(model).__name__}")
    model.check_records()
    last, ledger = last_certificate(model), getattr(model, "ledger_", ())
    seeded, embedder = last.seeded if last else None, head_of(model).reading.get("embedder")
    return removal.explain(model.removal_report_, ledger, seeded, embedder)
