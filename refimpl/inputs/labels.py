"""A caller's labels, groups, class list and class weights, as NumPy vectors on the host.

Each label keeps its exact value. Integers that no NumPy type holds together stay Python's, in a
vector of objects: NumPy would make floats of them, and those that pass 2⁵³ would collide.
"""

import datetime
import decimal
import enum
import re
import uuid
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np
from array_api_compat import is_array_api_obj

from refimpl import checks, limits
from refimpl.dispatch import Array, to_host
from refimpl.inputs import ids, sparse
from refimpl.inputs.containers import is_foreign_array, is_list, is_vector
from refimpl.inputs.spelling import as_text, iso_time, look_alikes, loosely, number
from refimpl.mechanisms.arguments import require_finite, require_same_library

FROM_LABELS = "from_labels"
_FEW_CLASSES = 20
_PLAIN = {str, int, float, bool}


def column(name: str, values: Any, X: Array, first_row: int = 0) -> Array:
    """One value for each row of `X`, as a NumPy vector of numbers or of strings."""
    vector = _vector(name, values, X, first_row)
    return vector if name == "groups" else plain(name, vector, first_row)


def _vector(name: str, values: Any, X: Array, first_row: int) -> Array:
    if is_foreign_array(values):
        require_same_library(**{"X": X, name: values})
    vector = ids.group_ids(values, first_row) if name == "groups" else on_host(values)
    if vector.ndim == 2 and vector.shape[1] == 1:
        from sklearn.utils import column_or_1d  # which prediction does without

        vector = column_or_1d(vector, warn=True)
    if vector.ndim != 1:
        raise ValueError(f"{name} should be a 1d array, with a value a row, not {vector.shape}")
    if len(vector) != X.shape[0]:
        raise mismatch(X.shape[0], name, len(vector))
    return vector


def labels(y: Any, X: Array, first_row: int = 0) -> Array:
    """A label for each row or, if `y` has several columns, an int8 matrix of zeros and ones."""
    if is_foreign_array(required(y)):
        require_same_library(X=X, y=y)
    matrix = on_host(y)
    if matrix.ndim != 2 or matrix.shape[1] < 2:
        return column("y", matrix, X, first_row)
    limits.check_classes(matrix.shape[1])
    if len(matrix) != X.shape[0]:
        raise mismatch(X.shape[0], "y", len(matrix))
    try:
        ones = matrix == 1
        bad = np.argwhere(~(ones | (matrix == 0)))
    except TypeError as error:  # pandas' NA is neither
        raise ValueError("y has a missing value; a matrix of labels holds 0 and 1") from error
    if len(bad):
        raise ValueError(
            f"row {first_row + bad[0, 0]} of y has {matrix[bad[0, :1], bad[0, 1]].tolist()[0]!r} "
            f"in column {bad[0, 1]}, but y should be a 1d array of labels, or a matrix of 0 and 1 "
            "with a column for each label"
        )
    return ones.astype(np.int8)


def targets(y: Any, X: Array, first_row: int = 0) -> Array:
    """A finite float64 for each row. As in a file, it may be written as text."""
    vector = _vector("y", required(y), X, first_row)
    if vector.dtype.kind in "biuf":
        values = vector.astype(np.float64, copy=False)
    else:
        values = np.fromiter(map(_as_float, vector), np.float64, len(vector))
    for row in np.flatnonzero(~np.isfinite(values))[:1]:
        raise ValueError(
            f"row {first_row + row} of y is {vector[row : row + 1].tolist()[0]!r:.80}, but a "
            "regressor's target is a number, and not missing, NaN or infinite; drop such rows, or "
            "for classes use a classifier"
        )
    return values


def _as_float(item: Any) -> float:
    try:
        return np.nan if isinstance(item, complex | np.datetime64 | np.timedelta64) else float(item)
    except (TypeError, ValueError, OverflowError):
        return np.nan


def label_names(classes: Array | None, columns: int) -> Array:
    """Of the columns of a matrix of labels."""
    if classes is not None and len(classes) != columns:
        raise ValueError(f"y has {columns} columns, but classes names {len(classes)} labels")
    return np.arange(columns) if classes is None else classes


def require_label_columns(columns: list[str] | None, classes: Array) -> None:
    """One column holds each row's vector of labels, so its name is no class's."""
    if columns and columns[1:] and classes.dtype.kind == "U" and columns != classes.tolist():
        raise ValueError(
            f"y has the columns {columns!r:.80}, but the classes are {classes.tolist()!r:.80}; "
            "give both the same names, in the same order"
        )


def in_given_order(classes: Any) -> Array:
    """A class list that names the columns of a matrix of labels."""
    if isinstance(classes, Set):
        raise ValueError("classes names the columns of y, so it must be a list, not a set")
    return plain("classes", on_host(list(classes)))


def mismatch(rows: int | str, name: str, length: int) -> ValueError:
    return ValueError(f"mismatched shapes: X has {rows} rows but {name} has {length}")


def required(y: Any) -> Any:
    if y is None:
        raise ValueError("fit requires y to be passed, but the target y is None")
    return y


def listed_classes(classes: Any) -> Array | None:
    """An estimator's `classes`, sorted, or None if they are to be read from the labels."""
    return class_list(classes) if is_listed(classes) else None


def is_listed(classes: Any) -> bool:
    return classes is not None and not (isinstance(classes, str) and classes == FROM_LABELS)


def class_list(classes: Any) -> Array:
    """The caller's public class list, sorted."""
    is_loose = isinstance(classes, Set | type(enum.Enum))
    vector = on_host(list(classes) if is_loose else classes)
    if vector.ndim != 1 or len(vector) < 2:
        raise ValueError(f"classes must list at least two labels, not {classes!r}")
    limits.check_classes(len(vector))
    unique, counts = np.unique(plain("classes", vector), return_counts=True)
    if counts.max() > 1:
        raise ValueError(f"classes lists {unique.tolist()[counts.argmax()]!r} more than once")
    return unique


def classes_in(y: Array, private_rows: int = 0) -> Array:
    """The labels that occur. With `private_rows`, most rows must not have one of their own."""
    classes = np.unique(y)
    is_many = len(classes) > _FEW_CLASSES
    if y.dtype.kind == "U":  # as from a text file
        values = map(number, classes.tolist()) if is_many or len(classes) == private_rows else ()
        is_continuous = any(value is not None and value != int(value) for value in values)
    else:
        is_continuous = y.dtype.kind == "f" and bool(np.any(classes != np.round(classes)))
    if is_continuous or (is_many and 0 < private_rows < 2 * len(classes)):
        raise ValueError(
            "Unknown label type: y is continuous, or has a value for nearly every row, but a "
            "classifier needs classes; use PrivateRegressor or --target, or put the values into "
            "public ranges, and list those as classes"
        )
    limits.check_classes(len(classes))
    if len(classes) < 2:
        raise ValueError("y holds one class only; pass the whole public list as classes=")
    if pair := look_alikes(classes.tolist()):  # In a list that is given, each would be meant.
        raise ValueError(
            f"the labels {pair[0]!a} and {pair[1]!a} differ only in case, spacing or Unicode form; "
            "spell the label one way or, if they are two, list both in classes= or --classes"
        )
    # The width of a string dtype could come from rows that were sliced away.
    return np.array(classes.tolist()) if classes.dtype.kind == "U" else classes


def classes_for(classes: Array, labels_are_text: bool) -> Array:
    """The public list, or if it is of strings and the labels are numbers, its positions.

    scikit-learn's ensembles and `cross_val_predict` hand the labels on as such positions. The
    labels' type decides, never their values.
    """
    if classes.dtype.kind != "U" or labels_are_text:
        return classes
    positions = np.arange(len(classes))
    are_numerals = all(re.fullmatch(r"[+-]?[0-9.]+", name) for name in classes)
    if are_numerals and set(classes) != set(positions.astype(str)):
        raise ValueError(
            f"y holds numbers, but classes holds strings like {classes.tolist()[0]!r}; use strings "
            "in both or numbers in both. Inside a wrapper that numbers the labels from 0, pass "
            f"classes=range({len(classes)})"
        )
    return positions


def require_comparable(y: Array, classes: Array) -> None:
    if (y.dtype.kind == "U") != (classes.dtype.kind == "U"):
        raise ValueError(
            f"y holds labels like {y[:1].tolist()[0]!r}, but classes holds labels like "
            f"{classes[:1].tolist()[0]!r}; use strings in both or numbers in both"
        )


def class_indices(y: Array, classes: Array, first_row: int = 0) -> Array:
    require_comparable(y, classes)
    if y.dtype.kind != classes.dtype.kind:  # NumPy might compare them as floats
        y, classes = y.astype(object), classes.astype(object)
    indices = np.minimum(np.searchsorted(classes, y), len(classes) - 1)
    if len(outside := np.flatnonzero(classes[indices] != y)):
        label = y[outside[:1]].tolist()[0]
        raise ValueError(
            f"row {first_row + outside[0]} of y has the label {label!r}, which is not in classes; "
            + _advice(label, classes.tolist())
        )
    return indices.astype(np.int32)


def _advice(label: Any, classes: list[Any]) -> str:
    if alike := [name for name in classes if loosely(name) == loosely(label)]:
        return f"it is spelled {label!a}, and the class {alike[0]!a}"
    advice = "add it to classes or drop the row"
    if classes == list(range(len(classes))):
        return f"{advice}. If classes holds strings, use strings in both"
    if label in range(len(classes)):
        return (
            f"{advice}. Inside VotingClassifier or cross_val_predict, which number the labels "
            f"from 0, pass classes=range({len(classes)})"
        )
    return advice


def public_weights(class_weight: Any, classes: Array) -> Array:
    """A positive weight for each of the sorted `classes`. One that is not named gets 1."""
    if not isinstance(class_weight, Mapping):
        raise TypeError(f"class_weight must be a dict from label to weight, not {class_weight!r}")
    require_no_names(class_weight, classes)
    places = {label: i for i, label in enumerate(classes.tolist())}
    weights = np.ones(len(classes))
    for label, weight in by_label(class_weight).items():
        if label not in places:
            raise ValueError(
                f"class_weight names {label!r}, which is not in classes; "
                f"those are labels like {classes.tolist()[0]!r}"
            )
        weights[places[label]] = checks.positive(f"the weight of class {label!r}", weight)
    return weights


def by_label(class_weight: Mapping[Any, Any]) -> dict[Any, Any]:
    """With keys that are read as labels are."""
    return {
        plain("class_weight", on_host([label])).tolist()[0]: weight
        for label, weight in class_weight.items()
    }


def has_names(labels: Iterable[Any]) -> bool:
    return any(isinstance(label, str) for label in by_label(dict.fromkeys(labels)))


def require_no_names(labels: Iterable[Any], classes: Array) -> None:
    """The labels of weights or of examples cannot be names if the fit's are numbers.

    A number may count the class list in its given order, as Hugging Face's do, or in sorted order.
    scikit-learn's wrappers count only the labels that occur, which are private.
    """
    if classes.dtype.kind != "U" and has_names(labels):
        raise ValueError(
            "y holds numbers, which may count the classes in their given order or in sorted order, "
            "so a name in class_weight or public could go to the wrong class. Use the numbers "
            "there too, or names in y. A scikit-learn wrapper numbers the labels that occur in y, "
            "in sorted order"
        )


def on_host(values: Any) -> Array:
    """Any container as a NumPy array, unchecked. A column of vectors becomes a matrix."""
    if sparse.is_sparse(values):
        values = sparse.dense(values)
    if isinstance(values, np.ndarray) and (np.ma.is_masked(values) or values.dtype.names):
        values = values.tolist()  # a masked entry becomes None
    if is_list(values):  # As objects, or NumPy would turn a NaN among strings into a string.
        array = np.fromiter(values, object)
    else:
        array = np.asarray(to_host(values) if is_array_api_obj(values) else values)
    is_column = array.dtype.kind == "O" and array.size and array.shape[1:] in ((), (1,))
    if not (is_column and array.ndim and is_vector(array.flat[0])):
        return array
    rows = [np.ravel(on_host(row)) for row in array.flat]
    for at, row in enumerate(rows):
        if len(row) != len(rows[0]):
            raise ValueError(
                f"row {at} has {len(row)} labels, but the first has {len(rows[0])}; for several "
                "labels a row, give a 0 or a 1 for each class, as MultiLabelBinarizer does"
            )
    return np.stack(rows)


def plain(name: str, vector: Array, first_row: int = 0) -> Array:
    """Numbers or strings, with none missing. Dates, UUIDs and bytes become their text."""
    if vector.dtype.kind in "OTSM":
        items = list(vector) if vector.dtype.kind == "M" else vector.tolist()
        if not set(map(type, items)) <= _PLAIN:
            items = list(map(_plain_item, items))
        _require_one_kind(name, items, first_row)
        vector = _exactly(items)
    elif vector.dtype.kind not in "biufU":
        raise _unknown_type(name, f"not {vector.dtype}")
    if vector.dtype.kind == "f":
        require_finite(name, vector)
    return vector


def joined(vectors: Sequence[Array]) -> Array:
    if len({"U" if vector.dtype.kind == "U" else vector.dtype for vector in vectors}) == 1:
        return np.concatenate(vectors)
    return _exactly([item for vector in vectors for item in vector.tolist()])


def _plain_item(item: Any) -> Any:
    if isinstance(item, enum.Enum):
        item = item.value
    if isinstance(item, datetime.date) and item == item:  # pandas's NaT is a date
        return iso_time(item)
    if isinstance(item, np.datetime64):
        return None if np.isnat(item) else iso_time(item)
    if getattr(item, "shape", None) == () and is_array_api_obj(item):
        item = to_host(item).item()
    if isinstance(item, bytes):
        return as_text(item)
    if isinstance(item, str | uuid.UUID):
        return str.__str__(item) if isinstance(item, str) else str(item)
    if isinstance(item, decimal.Decimal) and item.is_finite():
        return int(item) if item == int(item) else float(item)
    return item


def _require_one_kind(name: str, items: list[Any], first_row: int) -> None:
    kinds = set(map(type, items))
    if kinds <= _PLAIN - {str} or kinds == {str}:
        return
    wanted = {str} if str in kinds else _PLAIN
    row = next(row for row, item in enumerate(items) if type(item) not in wanted)
    if str in kinds:
        raise ValueError(
            f"row {first_row + row} of {name} is {items[row]!r:.80} among strings: missing, or of "
            "another type"
        )
    raise _unknown_type(name, f"but row {first_row + row} is {items[row]!r:.80}")


def _unknown_type(name: str, found: str) -> ValueError:
    return ValueError(
        f"Unknown label type: {name} must hold numbers or strings, with none missing, {found}"
    )


def _exactly(items: list[Any]) -> Array:
    vector = np.array(items)
    if vector.dtype.kind not in "fO" or not any(type(item) is int for item in items):
        return vector
    if vector.dtype.kind == "f" and np.abs(vector).max() < 2**53:
        return vector
    floats = np.array([item if type(item) is float else 0.0 for item in items])
    return np.array(items, dtype=object) if np.isfinite(floats).all() else floats  # to be refused
