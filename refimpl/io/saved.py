"""Opening a saved object of any kind. Each kind's code is imported when it is needed."""

import os
from pathlib import Path
from typing import Any

from refimpl import container
from refimpl.linear.head import KINDS, Head

_ONNX_START = b"\x08\x07\x12\x07refimpl"  # the IR version and the producer


def load(path: str | os.PathLike[str], *, backend: str | None = None, embedder: Any = None) -> Any:
    """Return the model, encoder or codebook that refimpl saved. Nothing is unpickled or run.

    A codebook comes without an ε, since its file may be the host's: assign your own.

    Parameters
    ----------
    path
        The file, or the folder of a store from `refimpl train --removable`.
    backend
        "numpy", "torch" or "jax" fixes where the object computes. It takes any array type.
    embedder
        The folder of a copy of the model's embedder, or an `Embedder` with its own device or
        progress bar. Weights other than those that the model was trained with are refused.

    Examples
    --------
    >>> import refimpl
    >>> refimpl.PrivacyEncoder(dim=4, hidden_dim=8).save_pretrained("encoder.safetensors")
    >>> refimpl.load("encoder.safetensors").dim
    4
    """
    found = from_contents(contents := read(path), path, backend)
    if embedder is not None:
        from refimpl.linear.estimator import use_embedder

        if contents.kind not in KINDS:
            raise ValueError(f"{path} holds a {contents.kind}, which takes no embedder here")
        use_embedder(found, embedder)
    return found


def read(path: str | os.PathLike[str]) -> container.Contents:
    """A file, or the one in a store's folder."""
    if is_onnx(file := container.model_file(path)):
        raise ValueError(f"{path} is for an ONNX runtime; name the model that it was made from")
    return container.read(file)


def is_onnx(path: Path) -> bool:
    """Whether `export_onnx` wrote the file, under any name."""
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        return file.read(len(_ONNX_START)) == _ONNX_START


def head_in(contents: container.Contents, backend: str | None = None) -> Head:
    """What predicts in a model, a store or an export, without scikit-learn."""
    if contents.kind not in KINDS:
        raise ValueError(f"{contents.origin} holds a {contents.kind}, not a classifier")
    with container.reading(contents, contents.kind):
        head = Head.read(contents, backend)
        if contents.kind == "RemovableClassifier":
            from refimpl.removal import store

            store.read_state(contents, store.read_report(contents))  # for their checks
    return head


def report_in(contents: container.Contents) -> Any:
    """A model's `privacy_report_` or `removal_report_`, without scikit-learn."""
    from refimpl.removal import store
    from refimpl.training.report import PrivacyReport

    with container.reading(contents, contents.kind):
        if contents.kind == store.KIND:
            return store.read_report(contents)
        return PrivacyReport.from_json(contents.sections["report"])


def from_contents(
    contents: container.Contents, path: str | os.PathLike[str], backend: str | None = None
) -> Any:
    from refimpl.encoder import CodebookNoise, PrivacyEncoder, codebook_file, weights
    from refimpl.encoder.codebook_noise import with_codebook
    from refimpl.encoder.privacy_encoder import encoder_from
    from refimpl.io.text_codebook import TextCodebook
    from refimpl.removal import RemovableClassifier, store
    from refimpl.removal.certified_model import fill_removable
    from refimpl.training.estimator import PrivateClassifier, into_model
    from refimpl.training.regressor import PrivateRegressor

    if contents.kind == "LastKCertifiedRemoval":
        raise ValueError(
            f"{contents.origin} is the record of a torch model's last layers; open it with "
            "refimpl_torch.LastKCertifiedRemoval.load"
        )
    if contents.kind == weights.KIND:
        return encoder_from(PrivacyEncoder, contents, backend)
    if contents.kind == codebook_file.KIND:
        saved = codebook_file.Codebook.of(contents)
        kind = CodebookNoise if saved.texts is None else TextCodebook
        return with_codebook(kind(None, backend=backend), saved)
    if contents.kind == store.KIND:
        return fill_removable(RemovableClassifier(backend=backend), contents, path)
    model = PrivateRegressor if contents.kind == "PrivateRegressor" else PrivateClassifier
    return into_model(model(backend=backend), contents)
