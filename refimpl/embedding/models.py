"""Finding a public model's files, and the backend that runs it."""

import hashlib
import importlib
import json
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from safetensors import SafetensorError

from refimpl.dispatch import Array

PRECISIONS = ("int8", "int16", "float32")
PROBES = [
    "Where is my new card?",
    "The parcel arrived 3 days late, and the box was torn.",
    "What's the weather in São Paulo tomorrow",
    "She has had a dry cough since March; no fever.",
    "Please cancel order #48213 and refund £19.99!",
    "A great film, would watch again",
    "The court dismissed the appeal (see section 12).",
    "Python raises a KeyError when I import the module",
]
"""Public texts, on which a model is tried. They are part of its hash."""
_NETWORK: tuple[str, ...] = ("model_type", "num_attention_heads", "n_heads", "pad_token_id")
_NETWORK += ("hidden_act", "hidden_activation", "activation", "layer_norm_eps", "rms_norm_eps")


class Unsupported(ValueError):
    """The integer code does not cover this model."""


class Preparation(NamedTuple):
    """How a model takes its pixels: in a square with one of these sides, and standardised."""

    sides: tuple[int, ...]
    mean: tuple[float, ...]
    deviation: tuple[float, ...]


class Model:
    """What a backend provides. A *piece* is a `texts.Window` or an `images.Picture`."""

    precision: str
    sha256: str
    width: int
    preparation: Preparation | None = None
    """None for a model of texts."""
    window: float
    """A text of this many tokens or more is split."""

    def tokens(self, texts: list[str]) -> list[Sequence[int]]:
        raise NotImplementedError

    def embed(self, pieces: list[Any]) -> Iterator[tuple[list[int], Array]]:
        """Each batch's places among the pieces, and its vectors."""
        raise NotImplementedError


class Files:
    """Those of a folder, or of a model on the hub. The hub is asked only what the cache lacks."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self.is_local = name, Path(name).is_dir()
        if not self.is_local and (Path(name).is_absolute() or name.startswith((".", "~"))):
            raise ValueError("there is no such folder")
        self.revision = None if self.is_local else revision
        self.repository = name
        # A name with no owner is sentence-transformers' own, or an old one like bert-base-uncased.
        if not (self.is_local or "/" in name or isinstance(self.cached("config.json"), str)):
            with suppress(OSError):
                if Files(usual := f"sentence-transformers/{name}", revision).path("modules.json"):
                    self.repository = usual

    def path(self, file: str) -> Path | None:
        if self.is_local:
            return path if (path := Path(self.name, file)).is_file() else None
        from huggingface_hub import constants, errors, hf_hub_download

        if (found := self.cached(file)) is None:
            try:
                found = hf_hub_download(self.repository, file, revision=self.revision)
            except errors.EntryNotFoundError as error:
                # A file that is out of reach is not absent: without it, the vectors might differ.
                answers = (getattr(e, "response", None) for e in (error, error.__cause__))
                is_absent = any(getattr(answer, "status_code", 0) == 404 for answer in answers)
                if not is_absent and not constants.HF_HUB_OFFLINE:
                    cause = error.__cause__ or error
                    raise OSError(f"it is no folder, and the hub gave no {file}: {cause}") from None
        if not isinstance(found, str):
            return None
        self.revision = self.revision or Path(found).parents[file.count("/")].name
        return Path(found)

    def cached(self, file: str) -> Any:
        """Its path, or the cache's mark of a file that the model lacks, or None."""
        from huggingface_hub import try_to_load_from_cache

        return try_to_load_from_cache(self.repository, file, revision=self.revision)

    def json(self, file: str) -> Any:
        return json.loads(path.read_bytes()) if (path := self.path(file)) else {}

    def are_for_images(self) -> bool:
        return bool(self.json("config.json").keys() & {"num_channels", "vision_config"})

    def preparation(self) -> Preparation:
        config, given = self.json("config.json"), self.json("preprocessor_config.json")
        size = given.get("crop_size") or given.get("size") or 224
        side = min(size.values()) if isinstance(size, dict) else size
        # DINOv2 takes any size, and a thumbnail gains little from four times the work.
        sides = (side // 2, side) if config.get("model_type") == "dinov2" else (side,)
        if not given.get("do_normalize", True):
            return Preparation(sides, (0.0,), (1.0,))
        mean, deviation = (np.ravel(given.get(key, 0.5)) for key in ("image_mean", "image_std"))
        return Preparation(sides, tuple(mean.tolist()), tuple(deviation.tolist()))


# A model stays loaded while an embedder holds it, or while it is one of the last two.
_loaded = WeakValueDictionary[Any, Model]()
_recent = deque[Model](maxlen=2)


def load(files: Files, precision: str | None, device: str | None, cuts: bool = False) -> Model:
    """With `cuts`, a text is cut at the model's length, as format versions 1 and 2 had it."""
    if not cuts and not files.path("config.json") and not files.path("modules.json"):
        where = (
            "that folder"
            if files.is_local
            else f"there is no such folder, and {files.repository} on the hub"
        )
        raise ValueError(f"{where} has no config.json")
    stamps = []
    if files.is_local:  # so that a folder which was overwritten is read again
        for path in sorted([*Path(files.name).glob("*"), *Path(files.name).glob("*/*")]):
            if path.is_file():
                stat = path.stat()
                stamps.append((path, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    key = files.name, files.revision, tuple(stamps), device, cuts
    if (model := _loaded.get((key, precision))) is None:
        model = _loaded_afresh(files, precision, device, cuts)
        _loaded[key, precision] = _loaded[key, model.precision] = model
        _recent.append(model)
    return model


def _loaded_afresh(files: Files, precision: str | None, device: str | None, cuts: bool) -> Any:
    if precision != "float32" and (precision or not _uses_gpu(device)):
        try:
            return importlib.import_module("refimpl_cpu.transformer").load(files, precision)
        except (Unsupported, ImportError):  # numba may not support this Python
            if precision:
                raise
    return importlib.import_module("refimpl_torch.embedding").load(files, device, cuts)


def _uses_gpu(device: str | None) -> bool:
    if device is not None:
        return str(device).partition(":")[0] != "cpu"
    try:  # torch takes seconds to import
        return "+cpu" not in version("torch") and bool(
            importlib.import_module("torch").accelerator.is_available()
        )
    except PackageNotFoundError:
        return False


def fingerprint(
    weights: Iterable[tuple[str, Array]], config: dict[str, Any], *settings: Any
) -> str:
    """A hash of named values, not of files, so that a copy that was saved again has it too."""
    digests = sorted(
        (name, hashlib.sha256(np.ascontiguousarray(w, "<f4").data).hexdigest())
        for name, w in weights
    )
    network = [config.get(key) for key in _NETWORK]
    return hashlib.sha256(
        json.dumps([digests, network, settings], sort_keys=True).encode()
    ).hexdigest()


@contextmanager
def loading(what: str) -> Iterator[None]:
    """Name what could not be loaded, for want of a package or of the model. Send no telemetry."""
    try:
        from huggingface_hub import constants

        usual, constants.HF_HUB_DISABLE_TELEMETRY = constants.HF_HUB_DISABLE_TELEMETRY, True
        try:
            yield
        finally:
            constants.HF_HUB_DISABLE_TELEMETRY = usual
    except ModuleNotFoundError as error:
        advice = "install refimpl with its [text] extra, or [images] for images"
        raise ModuleNotFoundError(f"cannot load {what} ({error}); {advice}") from error
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise ValueError(f"cannot load {what}: {error}") from error
