"""A linear head as an ONNX graph that computes what `LinearClassifier` does on float32 rows.

Import this module only when it is needed: the onnx package is optional.
"""

from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from refimpl.dispatch import Array, to_host
from refimpl.linear.head import LinearClassifier, head_of, is_multilabel
from refimpl.mechanisms.clipping import safely_below

OPSET, IR_VERSION = 13, 7
"""Those of ONNX 1.8, which old runtimes read too."""
_MOST_BYTES = 2**31 - 2**20  # protobuf's limit, less room for the nodes
_TINY = np.finfo(np.float32).smallest_normal


class _Builder:
    """Each method returns the name of the value that it has added."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def constant(self, name: str, values: Any, dtype: Any = np.float32) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def node(self, name: str, operator: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name


def head_graph(model: LinearClassifier) -> GraphProto:
    """From the rows `X` to `label`, `probabilities` and `logits`, for any number of rows."""
    coef, intercept = _float32_weights(model)
    count, width = coef.shape
    graph = _Builder()
    rows = _unit_rows(graph, "X", coef) if head_of(model).unit_rows else "X"
    weights = graph.constant("coef", coef), graph.constant("intercept", intercept)
    logits = graph.node("logits", "Gemm", rows, *weights, transB=1)
    zeros = _zeros_if_finite(graph, "X")
    if is_multilabel(model):
        graph.node("probabilities", "Sigmoid", logits)
        present = graph.node("present", "Greater", logits, graph.constant("zero", 0))
        ones = graph.node("ones", "Cast", present, to=TensorProto.INT64)
        graph.node("label", "Add", ones, zeros)
        label = helper.make_tensor_value_info("label", TensorProto.INT64, ["rows", count])
    else:
        graph.node("probabilities", "Softmax", logits, axis=1)
        best = graph.node("checked", "Add", graph.node("best", "ArgMax", logits, axis=1), zeros)
        index = graph.node("index", "Reshape", best, graph.constant("flat", [-1], np.int64))
        classes = graph.constant("classes", *_classes(model.classes_))
        graph.node("label", "Gather", classes, index)
        label = helper.make_tensor_value_info("label", graph.constants[-1].data_type, ["rows"])
    x, *scores = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", size])
        for name, size in (("X", width), ("probabilities", count), (logits, count))
    )
    return helper.make_graph(graph.nodes, "classifier", [x], [label, *scores], graph.constants)


def _float32_weights(model: LinearClassifier) -> tuple[Array, Array]:
    count, width = model.coef_.shape
    if (size := 4 * count * (width + 1)) > _MOST_BYTES:
        raise ValueError(f"the weights take {size:,} bytes, but an ONNX file holds at most 2 GiB")
    with np.errstate(over="ignore"):
        coef, intercept = (to_host(a).astype(np.float32) for a in (model.coef_, model.intercept_))
    if not (np.isfinite(coef).all() and np.isfinite(intercept).all()):
        raise ValueError("the weights are not finite in float32, in which an ONNX model computes")
    return coef, intercept


def _unit_rows(graph: _Builder, x: str, like: Array) -> str:
    """As `clipping.unit_rows`. ONNX's own LpNormalization squares first, and so overflows."""
    tiny = graph.constant("tiny", _TINY)
    largest = graph.node("largest", "ReduceMax", graph.node("sizes", "Abs", x), axes=[1])
    peak = graph.node("peak", "Clip", largest, tiny, graph.constant("huge", 1 / _TINY))
    scaled = graph.node("scaled", "Div", x, peak)
    norm = graph.node("divisor", "Max", graph.node("norm", "ReduceL2", scaled, axes=[1]), tiny)
    factor = graph.node("factor", "Div", graph.constant("length", safely_below(1.0, like)), norm)
    return graph.node("unit_rows", "Mul", scaled, factor)


def _zeros_if_finite(graph: _Builder, x: str) -> str:
    """A column of zeros, or an error. A NaN would otherwise get a label like any other row's.

    ONNX has no assertion, but an index past the end is an error, and the runtime names the node.
    """
    differences = graph.node("differences", "Sub", x, x)  # NaN for an infinity too
    total = graph.node("total", "ReduceSum", differences, graph.constant("across", [1], np.int64))
    bad = graph.node("bad", "Cast", graph.node("is_nan", "IsNaN", total), to=TensorProto.INT64)
    return graph.node("X_must_be_finite", "Gather", graph.constant("zeros", [0], np.int64), bad)


def _classes(classes: Array) -> tuple[list[Any], Any]:
    """The labels, and a dtype that follows from their values alone, as after saving and loading."""
    names = classes.tolist()
    kinds = set(map(type, names))
    if kinds == {int} and all(-(2**63) <= name < 2**63 for name in names):
        return names, np.int64
    if kinds in ({bool}, {float}):
        return names, kinds.pop()
    return list(map(str, names)), object
