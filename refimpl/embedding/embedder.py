"""`Embedder`, and the record by which a saved model knows its own.

A vector must not depend on other texts or images, even in its last bit: that bit can change how
another person's row is rounded. Each backend's module says why its own do not.
"""

import inspect
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np

from refimpl.dispatch import Array
from refimpl.embedding import images as image_input
from refimpl.embedding import texts as text_input
from refimpl.embedding.models import PRECISIONS, Files, Model, load, loading

DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_FOR_IMAGES = "facebook/dinov2-small"

Record: TypeAlias = dict[str, Any] | str
"""Files of format versions 1 and 2 have just a name. It means float32, with long texts cut."""


class Embedder:
    """Turns texts or images into vectors with a public model. It is a scikit-learn transformer.

    Each vector depends on its own text or image alone, to the last bit, so embedding costs no
    privacy. A long text is read whole, in windows. The model is loaded when it is first needed.

    Parameters
    ----------
    name
        A model on the Hugging Face hub, or its folder. By default it is all-MiniLM-L6-v2 for texts,
        and dinov2-small for images. None of a model's own code is run.
    images
        With True, strings are the paths of images. By default the named model decides, or else
        the input: strings are texts, and `Path`s, PIL images and uint8 arrays are images.
    precision
        "int8" or "int16", which run on the CPU, or "float32". By default it is float32 on a GPU or
        for a network that has no integer code, int8 where that is faster and close enough, and
        else int16.
    device
        torch's name for the device of a float32 model. By default a GPU is used if there is one.
    progress
        Show a progress bar. It gives no count and no rate, since the number of rows is private.
    record
        Another embedder's `record_`. This one then gives the same vectors, or refuses to run.
        `name` may then be the folder of a copy of that model.

    Attributes
    ----------
    record_
        What decides the vectors, as JSON: the name, a hash of the weights, and the precision.

    Examples
    --------
    >>> import refimpl
    >>> refimpl.Embedder().transform(["Where is my card?", "I was charged twice."]).shape
    (2, 384)
    """

    # It has scikit-learn's methods but not its base class, which takes a second to import.
    __module__ = "refimpl"

    def __init__(
        self,
        name: str | os.PathLike[str] | None = None,
        *,
        images: bool | None = None,
        precision: str | None = None,
        device: str | None = None,
        progress: bool = False,
        record: Record | None = None,
    ) -> None:
        self.name, self.images, self.precision = name, images, precision
        self.device, self.progress, self.record = device, progress, record
        self._fitted: Record | None = None
        self._model: Model | None = None

    @property
    def record_(self) -> Record:
        if (record := self._fitted or self.record) is None:
            raise AttributeError("an Embedder has a record_ once it is fitted")
        return record

    def fit(self, X: Any = None, y: Any = None) -> Self:
        """Load the model and set `record_`. Only the type of X's items is read."""
        self._fitted = self._model = None
        self._model, self._fitted = self._load([] if X is None else _items(X))
        return self

    def transform(self, X: Any) -> Array:
        """One float32 row for each text or image. A missing text is read as an empty one."""
        items = _items(X)
        model = self._load(items)[0]
        if model.preparation:
            return self._vectors(model, image_input.pictures(items, model.preparation))
        image_input.refuse_as_texts(items, surely_texts=self._reads_images() is False)
        texts = text_input.filled(items, model)
        places = {text: place for place, text in enumerate(dict.fromkeys(texts))}
        parts = text_input.windows(list(places), model)
        rows = self._vectors(model, [window for windows in parts for window in windows])
        return text_input.joined(rows, parts)[[places[text] for text in texts]]

    __call__ = transform

    def fit_transform(self, X: Any, y: Any = None) -> Array:
        items = _items(X)
        return self.fit(items).transform(items)

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        width = self._load([])[0].width
        return np.array([f"embedder{i}" for i in range(width)], dtype=object)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {name: getattr(self, name) for name in inspect.signature(Embedder).parameters}

    def set_params(self, **params: Any) -> Self:
        if unknown := params.keys() - self.get_params().keys():
            raise ValueError(f"an Embedder has no parameter {min(unknown)!r}")
        vars(self).update(params, _model=None)
        if params.keys() - {"device", "progress"}:
            self._fitted = None
        return self

    def __repr__(self) -> str:
        defaults = Embedder().get_params()
        given = (f"{k}={v!r}" for k, v in self.get_params().items() if v is not defaults[k])
        return f"Embedder({', '.join(given)})"

    def __copy__(self) -> Self:
        """It shares the loaded model, which a pickle leaves out."""
        vars(other := type(self)()).update(vars(self))
        return other

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_model": None}

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import InputTags, Tags, TargetTags, TransformerTags

        inputs = InputTags(two_d_array=False, string=True)
        outputs = TransformerTags(preserves_dtype=[])
        return Tags(None, TargetTags(False), outputs, requires_fit=False, input_tags=inputs)

    def _reads_images(self) -> bool | None:
        record = self._fitted or self.record
        if record is None:
            return self.images
        return isinstance(record, dict) and record["input"] == "images"

    def _load(self, items: list[Any]) -> tuple[Model, Record]:
        if self.precision not in (None, *PRECISIONS):
            raise ValueError(f"precision must be one of {PRECISIONS}, not {self.precision!r}")
        if (record := self._fitted or self.record) is not None:
            self._model = self._model or self._recorded_model(checked_record(record))
            return self._model, record
        images = image_input.holds_images(items) if self.images is None else self.images
        name = os.fspath(self.name or (DEFAULT_FOR_IMAGES if images else DEFAULT_EMBEDDER))
        with loading(f"the embedding model {name!r}"):
            files = Files(name)
            kind = "images" if files.are_for_images() else "texts"
            if (images or self.images is False) and images != (kind == "images"):
                raise ValueError(f"it is a model for {kind}")
            model = load(files, self.precision, self.device)
        if kind == "texts":
            image_input.refuse_as_texts(items, surely_texts=self.images is False)
        run = {"input": kind, "sha256": model.sha256, "precision": model.precision}
        return model, {"name": name, "revision": files.revision, **run}

    def _recorded_model(self, record: Record) -> Model:
        own = name_of(record)
        name = os.fspath(self.name or own)
        if self.images not in (None, self._reads_images()):
            raise ValueError(f"the embedder {own!r} reads {'texts' if self.images else 'images'}")
        with loading(f"the embedding model {name!r}"):
            if isinstance(record, dict):
                files = Files(name, record["revision"] if name == own else None)
                model = load(files, record["precision"], self.device)
                if model.sha256 == record["sha256"]:
                    return model
            elif Path(name).name.casefold() == Path(own).name.casefold():
                return load(Files(name), "float32", self.device, cuts=True)
        if isinstance(record, str):
            advice = f"if {name} is a copy, name its folder, or a link to it, {Path(own).name}"
        else:
            advice = f"{name} now has other weights or settings, so name a copy of the original"
        raise ValueError(
            f"the model's rows were embedded by {own}, and another embedder's vectors would mean "
            f"nothing to it; {advice}"
        )

    def _vectors(self, model: Model, pieces: list[Any]) -> Array:
        from tqdm import tqdm

        rows = np.zeros((len(pieces), model.width), np.float32)
        # A tokenizer that adds no token of its own makes nothing of an empty text.
        places = np.flatnonzero([piece.size for piece in pieces])
        style = {"bar_format": "{l_bar}{bar}|", "delay": 1.0, "leave": False}
        with tqdm(desc="embedding", total=len(places), disable=not self.progress, **style) as bar:
            for batch, vectors in model.embed([pieces[place] for place in places]):
                rows[places[batch]] = vectors
                bar.update(len(batch))
        return rows


def name_of(record: Record) -> str:
    return record if isinstance(record, str) else str(record["name"])


def checked_record(value: Any) -> Record:
    """A record that may come from anyone's file."""
    if isinstance(value, str) and value:
        return value
    if (
        isinstance(value, dict)
        and value.keys() == {"name", "revision", "input", "sha256", "precision"}
        and all(isinstance(value[key], str) and value[key] for key in ("name", "sha256"))
        and (value["revision"] is None or str(value["revision"]).isalnum())
        and value["input"] in ("texts", "images")
        and value["precision"] in PRECISIONS
    ):
        return value
    raise ValueError(f"this is no embedder's record: {value!r:.200}")


def _items(X: Any) -> list[Any]:
    shape: tuple[int, ...] = getattr(X, "shape", ())
    if len(shape) == 2 and shape[1] == 1:  # as a ColumnTransformer hands a column over
        return list(np.asarray(X)[:, 0])
    # A string would be read as its characters, a table as its names, and an image as its lines.
    is_one = isinstance(X, str | bytes | dict) or (len(shape) == 3 and shape[2] in (3, 4))
    if is_one or len(shape) == 2 or not isinstance(X, Iterable):
        found = type(X).__name__ + (f" of shape {tuple(shape)}" if shape else "")
        raise TypeError(f"an embedder takes a list or a column of texts or images, not a {found}")
    return list(X.to_pylist() if hasattr(X, "to_pylist") else X)
