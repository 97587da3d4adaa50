"""Handing a classifier over as an ONNX file, with its classes and its guarantee."""

import importlib.util
import json
import os
from contextlib import ExitStack
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from sklearn.utils.validation import check_is_fitted

from refimpl import container
from refimpl.io.saved import is_onnx as is_onnx
from refimpl.linear.head import file_columns, is_multilabel
from refimpl.removal import RemovableClassifier
from refimpl.removal.certificate import Guarantee
from refimpl.removal.certified_model import exporting
from refimpl.removal.retained import RemovalReport
from refimpl.training import PrivateClassifier
from refimpl.training.report import PrivacyReport

Classifier = PrivateClassifier | RemovableClassifier
_PRIVATE_TERMS = (
    *("epsilon", "delta", "mu", "method", "unit"),
    *("seeded", "classes_public", "public_examples"),
)


@dataclass(frozen=True)
class Metadata:
    """What an ONNX file says of itself."""

    version: int
    kind: str
    classes: list[Any]
    multilabel: bool
    embedder: str | None
    guarantee: dict[str, Any]
    report: PrivacyReport | RemovalReport
    """The guarantee as a model holds it, but with no releases, salt or proof."""


def export_onnx(model: Classifier, path: str | os.PathLike[str]) -> None:
    """Write a classifier as an ONNX model, which any ONNX runtime serves without refimpl.

    The graph takes float32 rows `X`, and gives `label`, `probabilities` and `logits`. Its metadata
    holds the classes and the guarantee, and no row, id, seed or key. A model gives the same bytes
    before and after it is saved or exported. This needs the `onnx` extra.

    Parameters
    ----------
    model
        A fitted `PrivateClassifier` or `RemovableClassifier`.
    path
        The file to write, whole or not at all. `RemovableClassifier.export` says what is refused.

    Examples
    --------
    >>> import onnxruntime, refimpl
    >>> model = refimpl.RemovableClassifier().fit([[1, 0], [0, 1]], ["no", "yes"])
    >>> refimpl.export_onnx(model, "model.onnx")
    >>> onnxruntime.InferenceSession("model.onnx").run(["label"], {"X": [[0.1, 0.9]]})[0].tolist()
    ['yes']
    """
    if not isinstance(model, Classifier):
        raise TypeError(f"only a classifier can be written as ONNX, not a {type(model).__name__}")
    check_is_fitted(model)
    with ExitStack() as stack:
        stores = (
            []
            if isinstance(model, PrivateClassifier)
            else stack.enter_context(exporting(model, path))
        )
        container.require_writable(path, *stores, onnx=True)
        container.write_atomically(path, _serialised(model))


def read_metadata(path: Path) -> Metadata:
    _require_onnx()
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
    from onnx import ModelProto

    try:
        entries = ModelProto.FromString(path.read_bytes()).metadata_props
        found = {entry.key: entry.value for entry in entries}
        if (version := int(found["format_version"])) <= container.FORMAT_VERSION:
            names = ("classes", "multilabel", "embedder", "guarantee")
            parts = {name: json.loads(found[name]) for name in names}
            return Metadata(version, found["kind"], **parts, report=_report(parts["guarantee"]))
    except (DecodeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or has lost its metadata ({error!r})") from error
    raise container.too_new(path, version)


def _require_onnx() -> None:
    if importlib.util.find_spec("onnx") is None:
        raise ImportError("ONNX files need the onnx package: pip install 'refimpl[onnx]'")


def _serialised(model: Classifier) -> bytes:
    """With no time and no release number, so that whoever exports again can compare the bytes."""
    _require_onnx()
    from onnx import helper

    from refimpl.linear.onnx_graph import IR_VERSION, OPSET, head_graph

    proto = helper.make_model(
        head_graph(model),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="refimpl",
    )
    helper.set_model_props(proto, _metadata(model))
    return bytes(proto.SerializeToString(deterministic=True))


def _metadata(model: Classifier) -> dict[str, str]:
    names = getattr(model, "feature_names_in_", None)
    is_removable = isinstance(model, RemovableClassifier)
    sections = {
        "classes": model.classes_.tolist(),
        "multilabel": is_multilabel(model),
        "feature_names": None if names is None else names.tolist(),
        "embedder": file_columns(model).get("embedder"),
        "guarantee": _guarantee(model),
    }
    return {
        # The lowest that holds it, so that a model gives the same bytes in every later release.
        "format_version": "3" if "backend" in sections["guarantee"] else "2",
        "kind": (RemovableClassifier if is_removable else PrivateClassifier).__name__,
        **{name: json.dumps(part, sort_keys=True) for name, part in sections.items()},
    }


def _guarantee(model: Classifier) -> dict[str, Any]:
    """Field by field, so that nothing which a report gains later leaves by accident."""
    if isinstance(model, PrivateClassifier):
        terms = {
            name: getattr(model.privacy_report_, name) for name in (*_PRIVATE_TERMS, "backend")
        }
        return {"type": "differential privacy", **{n: v for n, v in terms.items() if v is not None}}
    report = model.removal_report_
    return {
        "type": "removal only",
        **asdict(report.guarantee),
        "classes_public": report.classes_public,
        "certificate_sha256": report.certificate_sha256,
        # A store always knows, but must give the bytes of its export, which may not.
        "seeded": report.proof and report.proof.certificate.seeded,
    }


def _report(terms: dict[str, Any]) -> PrivacyReport | RemovalReport:
    if terms["type"] == "differential privacy":
        known = {name: terms[name] for name in _PRIVATE_TERMS}
        return PrivacyReport(**known, releases=(), backend=terms.get("backend"))
    guarantee = Guarantee(*(terms[field.name] for field in fields(Guarantee)))
    return RemovalReport(guarantee, terms["classes_public"], terms["certificate_sha256"], b"")
