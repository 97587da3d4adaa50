"""From data files to the batches that a model takes, and its public examples."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from refimpl import limits
from refimpl.dispatch import Array, ProcessGroup
from refimpl.inputs.batches import Batch, joined
from refimpl.inputs.cells import objects
from refimpl.inputs.encoding import Encoding
from refimpl.inputs.ids import is_id_name, is_index_name, person
from refimpl.inputs.labels import joined as joined_names
from refimpl.inputs.sparse import is_scipy
from refimpl.inputs.tables import Schema, Table
from refimpl.io import image_files
from refimpl.io.class_lists import OwnClasses, label_matrix, labels_among
from refimpl.io.files import ARRAY_FORMATS, SUFFIXES, shards, suffix
from refimpl.io.id_list import checked_ids, require_no_measurements
from refimpl.io.selection import (
    DEFAULT_LABEL,
    Data,
    MissingColumn,
    Selection,
    flag_with,
    fold,
    listing,
)
from refimpl.io.shards import paired, read_shards
from refimpl.linear.head import Head

_DESCRIPTION = "description"
_RANK = "{rank}"


class Source:
    """The rows of a file or of its shards; with several workers, this worker's share of them.

    `paths` holds the data's path, and then that of the labels if they are kept apart. With
    `for_store`, the selection's groups are a store's ids. Without them an image's id is its path,
    and other new rows are numbered from `first_number`. `names` are a model's own for the columns.
    """

    def __init__(
        self,
        paths: list[Path],
        selection: Selection,
        workers: ProcessGroup = ProcessGroup(),  # noqa: B008
        for_store: bool = False,
        first_number: int = 0,
        names: tuple[str | int, ...] = (),
    ) -> None:
        self._names = names
        self._for_store, self._first_number = for_store, first_number
        self._paths = [Path(str(path).replace(_RANK, str(workers.rank))) for path in paths]
        if selection.remembered and SUFFIXES.get(suffix(self._paths[0])) in ARRAY_FORMATS:
            selection = replace(selection, images=False)  # but their vectors
        self._images = image_files.find_images(self._paths[0]) if selection.images else None
        self._files = self._images or shards(self._paths[0])
        self._label_files = shards(self._paths[1]) if paths[1:] else []
        self.files = [*self._paths, *self._files, *self._label_files]
        if self._images and (self._label_files or selection.group is not None or selection.owner):
            raise ValueError(
                f"{self._paths[0]} has no columns; for ids, groups or labels of your own, name a "
                "file that lists them beside the images' paths"
            )
        if selection.images and not self._images:
            texts = selection.features or (image_files.path_column(self._files, selection),)
            selection = replace(selection, texts=texts, features=texts, remembered=False)
        has_no_ids = selection.for_fit and selection.group is None
        self.selection = replace(
            selection,
            numbered=has_no_ids and for_store and not selection.images,
            by_row=has_no_ids and not for_store,
        )
        self._share = ProcessGroup() if _RANK in str(paths[0]) else workers
        if self._share.size > 1:
            # Each takes its share by position, so all must see one list.
            workers.agree(shards=[(str(file), file.stat().st_size) for file in self._files])
        reading = self._read(self._files, like=None)
        if (first := next(reading, None)) is None:
            raise ValueError(f"{self._paths[0]} has no rows")
        self.first = first
        if workers.size > 1 and self.selection.by_row:  # none could see that an id repeats
            selection.require_roles(first.origin.path, first.keys)
        self._begun: Iterator[Data] | None = itertools.chain([first], reading)  # a pipe opens once
        workers.agree(feature_columns=first.feature_names)

    @property
    def path_column(self) -> str | None:
        """With images, what their paths are called."""
        return (*self.selection.texts, image_files.PATH)[0] if self.selection.images else None

    def batches(self, classes: Array = None, width: int | None = None) -> Iterator[Batch]:
        """One pass. With a model's `classes` and `width`, the rows must suit that model."""
        return (batch for batch, _ in self._with_owners(classes, width))

    def _with_owners(self, classes: Array, width: int | None) -> Iterator[tuple[Batch, Array]]:
        texts, width = self.first.texts, len(self._names) or width
        is_embedded = (
            texts or self.selection.images or (self.first.columns and self.selection.texts)
        )
        if is_embedded and all(file.is_file() for file in self._files):
            # Reading takes a moment and embedding takes minutes, so look for bad rows first.
            filled = sum(any(data.texts or ()) for data in self._labelled(classes))
            if texts and not filled and self._share.size == 1:
                name = self.selection.texts[0]
                raise ValueError(f"{self._paths[0]}: column {name!r} holds no text")
        for data in self._labelled(classes):
            if getattr(data.x, "ndim", None) == 2 and width not in (None, data.x.shape[1]):
                raise ValueError(
                    f"{self._paths[0]} gives rows of width {data.x.shape[1]}, "
                    f"but the model takes width {width}"
                )
            ids = data.groups if data.ids is None else data.ids
            if ids is None and (self._for_store or data.labels is None):
                ids = data.paths
            yield Batch(_rows(data, self.selection, self._names), data.labels, ids), data.owners

    def whole(self, classes: Array) -> tuple[Any, Array, Array, Array]:
        """All the rows at once, for a store, with their labels, ids and groups."""
        kept, owners, size = [], [], 0
        for batch, own in self._with_owners(classes, None):
            kept.append(batch)
            owners += [] if own is None else [own]
            x = batch.x.data if is_scipy(batch.x) else getattr(batch.x, "numbers", batch.x)
            size += sum(
                getattr(part, "nbytes", 0) for part in (x.values() if isinstance(x, dict) else [x])
            )
            limits.require_memory(
                3 * size,  # the joined batches, the model's own copy, and the solver's
                f"a store of the rows read so far from {self._paths[0]}",
                "a store holds its rows in memory, so give it fewer",
            )
        rest = joined([batch._replace(x=np.empty(0)) for batch in kept])
        x = _stacked([batch.x for batch in kept])
        return x, rest.y, rest.groups, joined_names(owners) if owners else None

    def columns(self) -> dict[str, Any]:
        """How the file was read. A model remembers it, for `request_for`."""
        selection, first = self.selection, self.first
        named = selection.features or ()
        is_vector = first.feature_names is None and first.texts is None and not selection.images
        role = "target" if selection.answer == "number" else "label"
        columns = {
            role: selection.label or ("label" if self._images else DEFAULT_LABEL),
            "label_columns": list(selection.label_columns),
            "group": selection.owner,
            "id" if self._for_store else "group": selection.group,
            "images": self.path_column,
            "text": first.texts is not None and selection.texts[0],
            "features": is_vector and (named[0] if len(named) == 1 else first.vector_name),
            # These would stop `add`, as they would have stopped the fit.
            "ignored": self._for_store and list(filter(is_index_name, selection.ignore)),
        }
        return {role: name for role, name in columns.items() if name}

    def _labelled(self, classes: Array) -> Iterator[Data]:
        """The batches, with each label as a class."""
        selection, own_classes, done = self.selection, OwnClasses(), 0
        people: dict[str, list[Array]] = {}
        for data in self._own_share():
            for name in selection.unclaimed(
                filter(is_id_name, data.keys if selection.by_row else ())
            ):
                hashes = (hash(str(person(key))) for key in data.keys[name])
                people.setdefault(name, []).append(np.fromiter(hashes, np.int64))
            if selection.numbered:
                self._check_index(data, done)
            done += len(data)
            if data.labels is not None and selection.answer == "classes":
                data = replace(data, labels=label_matrix(classes, data))
            elif data.labels is not None and selection.answer == "class":
                labels = own_classes(data) if classes is None else labels_among(classes, data)
                data = replace(data, labels=labels)
            for role in ("groups", "owners"):
                if (own := getattr(data, role)) is not None and selection.is_first_fit:
                    require_no_measurements(replace(data, groups=own), self._for_store)
                if own is not None and not selection.verbatim_ids:
                    data = replace(data, **{role: checked_ids(replace(data, groups=own))})
            yield data
        for name, parts in people.items():
            counts = np.unique(np.concatenate(parts), return_counts=True)[1]
            if counts.max() > 2 or done - len(counts) > done // 1000:  # a few ids clash by chance
                raise ValueError(
                    f"{self._paths[0]}: {name!r} is named like an id, and some rows share a value; "
                    f"pass {flag_with('--group', name)} if it says whose each row is, or else "
                    f"{flag_with('--ignore', name)}, or name it with --features if it is a feature"
                )

    def _check_index(self, data: Data, done: int) -> None:
        """Whoever forgets by a column that is not the row numbers would forget the wrong row."""
        first = self._first_number
        for name in self.selection.unclaimed(data.keys):
            # Every new frame's index counts from 0, and says nothing.
            starts = {first + done} if is_id_name(name) else {first + done, done}
            if all([*data.keys[name]] != [*map(str, range(n, n + len(data)))] for n in starts):
                cure = "" if first else f"{flag_with('--id', name)} to forget by it, or else "
                raise ValueError(
                    f"{data.origin.path}: column {name!r} looks like an index or an id, but the "
                    f"ids are the row numbers, from {first}; pass {cure}"
                    + flag_with("--ignore", name)
                )

    def _own_share(self) -> Iterator[Data]:
        """Workers share out the shards if there are enough, and else the rows."""
        rank, size = self._share.rank, self._share.size
        begun, self._begun = self._begun, None
        if 1 < size <= len(self._files) and not (self._label_files or self._images):
            yield from self._read(self._files[rank::size], self.first)
            return
        done = 0
        for data in begun or self._read(self._files, self.first):
            if own := data[(rank - done) % size :: size]:
                yield own
            done += len(data)

    def _read(self, files: list[Path], like: Data | None) -> Iterator[Data]:
        if self._images:
            return image_files.read_found(self._paths[0], self._images, self.selection)
        batches = self._read_files(files, like)
        return map(image_files.listed, batches) if self.selection.images else batches

    def _read_files(self, files: list[Path], like: Data | None) -> Iterator[Data]:
        selection = self.selection
        if not self._label_files:
            return read_shards(files, selection, like)
        roles = tuple(
            name
            for name in (
                selection.label,
                selection.group,
                selection.owner,
                *selection.label_columns,
            )
            if name
        )
        rows = replace(
            selection,
            label=None,
            label_columns=(),
            group=None,
            owner=None,
            labels_apart=True,
            grouped_elsewhere=selection.group is not None,
            ignore_if_present=selection.ignore_if_present + roles,
        )
        dialect = replace(selection.dialect, header_line=None)
        labels = replace(
            selection, texts=(), features=None, rows=False, labels_apart=True, dialect=dialect
        )
        return paired(read_shards(files, rows), read_shards(self._label_files, labels), self._paths)


def _rows(data: Data, selection: Selection, names: tuple[str | int, ...] = ()) -> Any:
    """As a model takes them: texts, paths, a matrix or a table."""
    if not (selection.as_table and data.feature_names):
        return data.texts or data.x
    names = names if len(names) == len(data.feature_names) else data.feature_names
    if data.columns:
        return dict(zip(names, data.columns, strict=True))
    return Table(Schema(names, (0,) * len(names)), data.x)


def _stacked(parts: list[Array]) -> Array:
    if isinstance(parts[0], list):
        return list(itertools.chain(*parts))
    if all(isinstance(part, Table) for part in parts):
        return replace(parts[0], numbers=np.concatenate([part.numbers for part in parts]))
    if isinstance(parts[0], dict | Table):  # a batch of numbers alone is read already
        parts = [
            p if isinstance(p, dict) else dict(zip(p.schema.names, p.numbers.T, strict=True))
            for p in parts
        ]
        return {name: _one_column([part[name] for part in parts]) for name in parts[0]}
    if not any(map(is_scipy, parts)):
        return np.concatenate(parts)
    import scipy.sparse

    return scipy.sparse.vstack([*map(scipy.sparse.csr_array, parts)], format="csr")


def _one_column(parts: list[Any]) -> Any:
    """Each batch may give a column's cells in another type."""
    if all(isinstance(part, np.ndarray) and part.dtype == parts[0].dtype for part in parts):
        return np.concatenate(parts)
    if all(
        hasattr(part, "type") and part.type == getattr(parts[0], "type", None) for part in parts
    ):
        import pyarrow as pa

        return pa.chunked_array(parts)
    return np.concatenate([*map(objects, parts)])


def request_for(head: Head, selection: Selection) -> Selection:
    """Read a file as the model's training file was read, unless `selection` says otherwise."""
    columns = head.columns
    roles = tuple(columns[role] for role in ("label", "target", "group", "id") if role in columns)
    roles += (*columns.get("ignored", ()), *columns.get("label_columns", ()))
    classes = () if head.classes is None else tuple(map(str, head.classes.tolist()))
    selection = replace(
        selection,
        for_fit=False,
        is_first_fit=False,
        usual_label=None if selection.label else columns.get("label") or columns.get("target"),
        ignore_if_present=roles,
        classes=() if head.multilabel else classes,
        answer="classes" if head.multilabel else "class" if classes else "number",
    )
    if head.multilabel and selection.label is not None:
        usual = columns.get("label_columns", () if "label" in columns else classes)
        if named := selection.label_columns or (() if selection.label else tuple(usual)):
            if sorted(map(fold, named)) != sorted(map(fold, classes)):
                raise ValueError(f"the model's labels are the columns {listing(classes)}")
            selection = replace(
                selection, label=selection.label and classes[0], label_columns=classes
            )
    elif selection.label_columns:
        raise ValueError("the model gives one answer a row, so name one column with --label")
    if head.encoding is not None:
        return _table_request(head.encoding, head.feature_names, selection)
    if selection.texts or selection.images:
        return selection
    if (
        isinstance(record := head.embedder and head.embedder.record_, dict)
        and record["input"] == "images"
    ):
        return replace(selection, images=True, remembered=True)
    if selection.features:
        return selection
    names = head.feature_names or ([columns["features"]] if "features" in columns else [])
    texts = (columns["text"],) if "text" in columns else ()
    return replace(selection, texts=texts, features=tuple(names) or None, remembered=True)


def _table_request(encoding: Encoding, known: list[str] | None, selection: Selection) -> Selection:
    """The model's columns, in its order. The flags may give all of a kind other names."""
    schema = encoding.schema
    if not isinstance(schema.names[0], str):
        features = selection.features or tuple(known or ()) or None
        return replace(selection, as_table=True, features=features, remembered=True)
    others = tuple(name for name in schema.names if name not in schema.texts)
    named = [name for name in selection.features or () if name not in selection.texts]
    renamed: dict[Any, str] = {}
    for own, given in (schema.texts, selection.texts), (others, named):
        if not {*map(fold, given)} <= {fold(str(name)) for name in own}:
            if len(given) != len(own):
                raise ValueError(
                    f"the model reads the columns {listing([*map(str, schema.names)])}"
                )
            renamed |= zip(own, given, strict=True)
    names = {name: renamed.get(name, str(name)) for name in schema.names}
    return replace(
        selection,
        as_table=True,
        remembered=not any(schema.widths),
        features=tuple(names.values()),
        texts=tuple(names[name] for name in schema.texts),
        widths=schema.widths,
        categorical=tuple(names[c.name] for c in encoding.columns if not c.knots),
    )


def read_examples(
    path: Path, selection: Selection, like: Data | None, classes: Array | None
) -> tuple[Array, Array]:
    """The rows and labels of a file with the columns that `selection` found in the data, `like`.

    It needs no groups. Its text may be called "description", and a row with none is left out.
    """
    if selection.images:
        images = replace(selection, group=None, texts=(), features=None, for_fit=False)
        return Source(
            [path], replace(images, remembered=True, usual_label=selection.label or "label")
        ).whole(classes)[:2]
    columns = (
        None if like is None else like.feature_names or (like.vector_name and (like.vector_name,))
    )
    selection = replace(
        selection,
        group=None,
        features=columns or selection.features,
        remembered=True,
        usual_label=selection.label or DEFAULT_LABEL,
        ignore=(),
        ignore_if_present=(*selection.ignore, *filter(None, [selection.group])),
        for_fit=False,
        keep_sparse=False,
        dialect=replace(selection.dialect, header_line=None),
    )
    try:
        batches = list(read_shards(shards(path), selection))
    except MissingColumn as error:
        if (error.name,) != selection.texts:
            raise
        if _DESCRIPTION not in map(fold, error.present):
            raise ValueError(f"{error}. Call its text {error.name!r} or {_DESCRIPTION!r}") from None
        batches = list(
            read_shards(shards(path), replace(selection, texts=(_DESCRIPTION,), features=None))
        )

    rows, labels = [], []
    for data in batches:
        y = data.labels if classes is None else labels_among(classes, data)
        if data.texts is None:
            rows.append(data.x)
            labels.append(y)
        elif kept := [row for row, text in enumerate(data.texts) if text.strip()]:
            rows.append([data.texts[row] for row in kept])
            labels.append(y[kept])
    if not rows:
        raise ValueError(f"{path} holds no examples")
    return _stacked(rows), np.concatenate(labels)
