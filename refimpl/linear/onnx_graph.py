"""A `Head` as an ONNX graph, which computes its rows' scores in float32.

Import this module only when it is needed: the onnx package is optional.
"""

from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from refimpl.dispatch import Array, to_host
from refimpl.inputs.cells import read_cell, spelling
from refimpl.inputs.encoding import Column, Encoding
from refimpl.linear.features import Features, has_words, numeric_features, require_declared
from refimpl.linear.head import Head
from refimpl.mechanisms.clipping import safely_below

OPSET, IR_VERSION = 13, 7
"""Those of ONNX 1.8, which old runtimes read too."""
ML_DOMAIN, ML_OPSET = "ai.onnx.ml", 2
_OUTPUTS = ("label", "probabilities", "logits", "prediction")
_FLOAT, _DOUBLE = TensorProto.FLOAT, TensorProto.DOUBLE
_OTHER_SPELLINGS = [
    *("NA", "N/A", "n/a", "NaN", "nan", "null", "NULL", "None", "none"),
    *("true", "True", "TRUE", "false", "False", "FALSE"),
]
_MOST_BYTES = 2**31 - 2**20  # protobuf's limit, less room for the nodes
_TINY = np.finfo(np.float32).smallest_normal


class _Builder:
    """Each method returns the name of the value that it has added."""

    def __init__(self, prefix: str) -> None:
        """`prefix` keeps the inner names apart from those of a table's columns."""
        self._prefix = prefix
        self.inputs: list[ValueInfoProto] = []
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def input(self, name: str, kind: int, *shape: int, note: str = "") -> str:
        self.inputs.append(helper.make_tensor_value_info(name, kind, ["rows", *shape], note))
        return name

    def constant(self, name: str, values: Any, dtype: Any = np.float32) -> str:
        name = self._prefix + name
        self.constants.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def node(self, name: str, operator: str, *inputs: str, **attributes: Any) -> str:
        name = name if name in _OUTPUTS else self._prefix + name
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def finished(self, name: str, **outputs: tuple[int, ...]) -> GraphProto:
        """Each output has its type, and then its shape after the rows."""
        values = [
            helper.make_tensor_value_info(output, kind, ["rows", *shape])
            for output, (kind, *shape) in outputs.items()
        ]
        return helper.make_graph(self.nodes, name, self.inputs, values, self.constants)


def head_graph(head: Head) -> GraphProto:
    """From any number of rows to `label`, `probabilities` and `logits`, or to `prediction`."""
    coef, intercept = _float32_weights(head)
    count, width = coef.shape
    graph = _Builder("" if head.encoding is None else "refimpl/")
    if head.encoding is None:
        x = graph.input("X", _FLOAT, width)
    else:
        x = _table_rows(graph, head.encoding)
    rows = _unit_rows(graph, x, coef) if head.unit_rows else x
    weights = graph.constant("coef", coef), graph.constant("intercept", intercept)
    logits = graph.node("logits", "Gemm", rows, *weights, transB=1)
    zeros = _zeros_if_finite(graph, x)
    if head.classes is None:
        _prediction(graph, head, logits, zeros)
        return graph.finished("regressor", prediction=(_DOUBLE,))
    if head.multilabel:
        graph.node("probabilities", "Sigmoid", logits)
        present = graph.node("present", "Greater", logits, graph.constant("zero", 0))
        ones = graph.node("ones", "Cast", present, to=TensorProto.INT64)
        graph.node("label", "Add", ones, zeros)
        label: tuple[int, ...] = TensorProto.INT64, count
    else:
        graph.node("probabilities", "Softmax", logits, axis=1)
        best = graph.node("checked", "Add", graph.node("best", "ArgMax", logits, axis=1), zeros)
        index = graph.node("index", "Reshape", best, graph.constant("flat", [-1], np.int64))
        classes = graph.constant("classes", *_classes(head.classes))
        graph.node("label", "Gather", classes, index)
        label = (graph.constants[-1].data_type,)
    scores = _FLOAT, count
    return graph.finished("classifier", label=label, probabilities=scores, logits=scores)


def _prediction(graph: _Builder, head: Head, scores: str, zeros: str) -> None:
    """As `Head.ramps` says, in float64, since a target may be far from zero."""
    names = "least", "rise", "start", "length"
    least, rise, start, length = map(graph.constant, names, head.ramps(), [np.float64] * 4)
    zeros = graph.node("wide_zeros", "Cast", zeros, to=_DOUBLE)
    past = graph.node("past", "Sub", graph.node("wide_scores", "Cast", scores, to=_DOUBLE), start)
    begun = graph.node("begun", "Max", graph.node("shares", "Div", past, length), zeros)
    shares = graph.node("ramps", "Min", begun, graph.constant("one", 1, np.float64))
    rises, axis = graph.node("rises", "Mul", shares, rise), graph.constant("axis", [1], np.int64)
    graph.node("prediction", "Add", graph.node("sum", "ReduceSum", rises, axis, keepdims=0), least)


def _table_rows(graph: _Builder, encoding: Encoding) -> str:
    """As `Features.rows`, in float64. A table of numbers alone comes as one matrix."""
    require_declared(encoding, "ONNX")
    if numeric_features(encoding):
        kind = _FLOAT if all(map(_fits_float32, encoding.columns)) else _DOUBLE
        cells = graph.node(
            "cells", "Cast", graph.input("X", kind, len(encoding.columns)), to=_DOUBLE
        )
    else:
        columns = [_column(graph, column, j) for j, column in enumerate(encoding.columns)]
        cells = graph.node("cells", "Concat", *columns, axis=1)
    features = Features.of(encoding)
    low, high, slope, base, mark, missing = map(
        graph.constant, Features._fields[1:7], features[1:7], [np.float64] * 6
    )
    x = graph.node(
        "x", "Gather", cells, graph.constant("source", features.source, np.int64), axis=1
    )
    clipped = graph.node("clipped", "Min", graph.node("raised", "Max", x, low), high)
    risen = graph.node("risen", "Mul", graph.node("above", "Sub", clipped, low), slope)
    ramps = graph.node("ramped", "Add", risen, base)
    marked = graph.node("marked", "Add", ramps, mark)
    known = graph.node("known", "Where", graph.node("is_low", "Equal", x, low), marked, ramps)
    rows = graph.node("wide_rows", "Where", graph.node("is_number", "Equal", x, x), known, missing)
    return graph.node("rows", "Cast", rows, to=_FLOAT)


def _fits_float32(column: Column) -> bool:
    """Whether float32 tells the column's values apart, as it does not for timestamps or ids."""
    declared = [read_cell(name)[0] for name in column.categories if name]
    knots = np.array(column.knots)
    with np.errstate(over="ignore"):
        is_exact = np.array_equal(np.array(declared, np.float32), declared)
        errors = np.abs(np.spacing(knots.astype(np.float32)))
    return is_exact and bool(np.all(np.maximum(errors[1:], errors[:-1]) < 1e-4 * np.diff(knots)))


def _column(graph: _Builder, column: Column, j: int) -> str:
    """An input under the column's name, and from it the column's part of the cells."""
    name = column.name
    if not isinstance(name, str) or name in ("", *_OUTPUTS) or name.startswith("refimpl/"):
        name = f"column {j}"
    if column.width:
        note = "each text's vector from the embedder, or zeros for none" * column.is_text
        x = graph.input(name, _FLOAT, column.width, note=note)
        x = graph.node(f"{j}/wide", "Cast", x, to=_DOUBLE)
        squares = graph.node(f"{j}/squares", "Mul", x, x)
        total = graph.node(
            f"{j}/sum", "ReduceSum", squares, graph.constant(f"{j}/1", [1], np.int64)
        )
        norms = graph.node(f"{j}/norms", "Sqrt", total)
        one = graph.node(f"{j}/one", "Div", norms, norms)  # NaN if the norm is 0 or not finite
        is_sound = graph.node(f"{j}/is_sound", "Equal", one, one)
        zero = graph.constant(f"{j}/zero", 0, np.float64)
        return graph.node(f"{j}", "Where", is_sound, graph.node(f"{j}/unit", "Div", x, norms), zero)
    x = graph.input(name, TensorProto.STRING if has_words(column) else _DOUBLE)
    if has_words(column):
        places = {category: place for place, category in enumerate(column.categories)}
        others = (*_OTHER_SPELLINGS, *(f"{word}.0" for word in places))
        places |= {w: places[spelling(w)] for w in others if spelling(w) in places}
        table = {"keys_strings": [*places], "values_int64s": [*places.values()]}
        x = graph.node(f"{j}/place", "LabelEncoder", x, domain=ML_DOMAIN, default_int64=-1, **table)
        x = graph.node(f"{j}/wide", "Cast", x, to=_DOUBLE)
    return graph.node(f"{j}", "Unsqueeze", x, graph.constant(f"{j}/1", [1], np.int64))


def _float32_weights(head: Head) -> tuple[Array, Array]:
    count, width = head.coef.shape
    if (size := 4 * count * (width + 1)) > _MOST_BYTES:
        raise ValueError(f"the weights take {size:,} bytes, but an ONNX file holds at most 2 GiB")
    with np.errstate(over="ignore"):
        coef, intercept = (to_host(a).astype(np.float32) for a in head.weights())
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
