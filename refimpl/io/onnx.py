"""Handing a model over as an ONNX file, with its classes and its guarantee."""

import importlib.util
import json
import os
import warnings
from contextlib import ExitStack
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from refimpl import container
from refimpl.embedding import name_of
from refimpl.linear.estimator import head_of
from refimpl.linear.head import Head
from refimpl.removal import RemovableClassifier
from refimpl.removal.certificate import Guarantee, fields_of
from refimpl.removal.certified_model import exporting
from refimpl.removal.retained import RemovalReport
from refimpl.training.estimator import PrivateModel
from refimpl.training.report import PrivacyReport

Model = PrivateModel | RemovableClassifier
_PRIVATE_TERMS = (
    *("epsilon", "delta", "mu", "method", "unit"),
    *("seeded", "classes_public", "public_examples"),
)
_OPTIONAL_TERMS = "backend", "start_sha256", "total_mu"


@dataclass(frozen=True)
class Metadata:
    """What an ONNX file says of itself."""

    version: int
    kind: str
    classes: list[Any] | None
    multilabel: bool
    embedder: str | None
    guarantee: dict[str, Any]
    report: PrivacyReport | RemovalReport
    """The guarantee as a model holds it, but with no releases, salt or proof."""


def export_onnx(model: Model, path: str | os.PathLike[str]) -> None:
    """Write a classifier or a regressor as ONNX, which any ONNX runtime serves without refimpl.

    The graph takes the rows `X`, or a table's raw columns, whose categories must be declared. It
    gives `label`, `probabilities` and `logits`, or a regressor's `prediction`. Its metadata holds
    the classes and the guarantee, and no row, id, seed or key. A model gives the same bytes before
    and after it is saved or exported. This needs the `onnx` extra.

    Parameters
    ----------
    model
        A fitted `PrivateClassifier`, `PrivateRegressor` or `RemovableClassifier`.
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
    if not isinstance(model, Model):
        raise TypeError(
            f"only a classifier or a regressor can be written as ONNX, not a {type(model).__name__}"
        )
    head, is_private = head_of(model), isinstance(model, PrivateModel)
    with ExitStack() as stack:
        stores = [] if is_private else stack.enter_context(exporting(model, path))
        container.require_writable(path, *stores, onnx=True)
        container.write_atomically(path, _serialised(head, _guarantee(model)))
    if head.embedder is not None:
        warnings.warn(
            "the ONNX file holds no embedder: give it the vectors from "
            f"{name_of(head.embedder.record_)}, as the model's embedder_ makes them",
            stacklevel=2,
        )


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


def _serialised(head: Head, guarantee: dict[str, Any]) -> bytes:
    """With no time and no release number, so that whoever exports again can compare the bytes."""
    _require_onnx()
    from onnx import helper

    from refimpl.linear.onnx_graph import IR_VERSION, ML_DOMAIN, ML_OPSET, OPSET, head_graph

    graph, opsets = head_graph(head), [helper.make_opsetid("", OPSET)]
    if any(node.domain for node in graph.node):
        opsets.append(helper.make_opsetid(ML_DOMAIN, ML_OPSET))
    proto = helper.make_model(
        graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="refimpl"
    )
    helper.set_model_props(proto, _metadata(head, guarantee))
    return bytes(proto.SerializeToString(deterministic=True))


def _metadata(head: Head, guarantee: dict[str, Any]) -> dict[str, str]:
    record = None if head.embedder is None else head.embedder.record_
    later: dict[str, Any] = {"embedder_record": record} if isinstance(record, dict) else {}
    later |= {} if head.encoding is None else {"encoding": head.encoding.to_json()}
    sections = {
        "classes": None if head.classes is None else head.classes.tolist(),
        "multilabel": head.multilabel,
        "feature_names": head.feature_names,
        "embedder": record and name_of(record),
        "guarantee": guarantee,
        **later,
    }
    return {
        # The lowest that holds it, so that a model gives the same bytes in every later release.
        "format_version": "3" if later or "backend" in guarantee else "2",
        "kind": head.kind,
        **{name: json.dumps(part, sort_keys=True) for name, part in sections.items()},
    }


def _guarantee(model: Model) -> dict[str, Any]:
    """Field by field, so that nothing which a report gains later leaves by accident."""
    if isinstance(model, PrivateModel):
        names = [*_PRIVATE_TERMS, *_OPTIONAL_TERMS]
        names += ["total_epsilon"] if model.privacy_report_.start_sha256 else []
        terms = {name: getattr(model.privacy_report_, name) for name in names}
        return {"type": "differential privacy", **{n: v for n, v in terms.items() if v is not None}}
    report = model.removal_report_
    return {
        "type": "removal only",
        **fields_of(report.guarantee),
        "classes_public": report.classes_public,
        "certificate_sha256": report.certificate_sha256,
        # A store always knows, but must give the bytes of its export, which may not.
        "seeded": report.proof and report.proof.certificate.seeded,
    }


def _report(terms: dict[str, Any]) -> PrivacyReport | RemovalReport:
    if terms["type"] == "differential privacy":
        known = {name: terms[name] for name in _PRIVATE_TERMS}
        known |= {name: terms.get(name) for name in _OPTIONAL_TERMS}
        return PrivacyReport(**known, releases=())
    guarantee = Guarantee(
        **{own.name: terms[own.name] for own in fields(Guarantee) if own.name in terms}
    )
    return RemovalReport(guarantee, terms["classes_public"], terms["certificate_sha256"], b"")
