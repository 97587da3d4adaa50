"""Finding images: those in a folder, with a subfolder for each class, and those that a table lists.

An image's id is its path within the folder, or as it is listed, with forward slashes.
"""

import os
import posixpath
import re
import unicodedata
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from refimpl.embedding.images import SUFFIXES
from refimpl.io.files import natural, reraise, shards
from refimpl.io.selection import BATCH_ROWS, Data, MissingColumn, Origin, Selection, listing
from refimpl.io.shards import read_shards

PATH = "path"
_PATH_COLUMNS = (PATH, "file", "filename", "file_name", "filepath", "file_path", "image_path")
_LITTER = re.compile(r"\..*|__MACOSX|@eaDir|Thumbs\.db|desktop\.ini|Icon\r", re.IGNORECASE)
_NOTES = re.compile(r"readme|licen[cs]e|.*\.(txt|md|rst|csv|tsv|jsonl?|xml|ya?ml)", re.IGNORECASE)
_OTHER_IMAGES = re.compile(r"\.(hei[cf]|jxl|jp2|dcm|dng|cr[23]|nef|arw|raf|orf|rw2)", re.IGNORECASE)
_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation"}


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def find_images(path: Path) -> list[Path] | None:
    """Those in a folder, one image, or a glob's. None if the path is that of a list."""
    if not path.is_dir():
        return shards(path) if is_image(path) else None
    found, others, seen = list[Path](), list[Path](), dict[str, str]()
    for parent, folders, names in os.walk(path, onerror=reraise, followlinks=True):
        # Images that are read twice would have twice the influence that the guarantee allows.
        if (first := seen.setdefault(os.path.realpath(parent), parent)) != parent:
            raise ValueError(f"{first} and {parent} are the same folder; leave one out")
        folders[:] = [name for name in folders if not _LITTER.fullmatch(name)]
        for file in (Path(parent, name) for name in names if not _NOTES.fullmatch(name)):
            if _LITTER.fullmatch(file.name):
                others += [file] * (is_image(file) and not file.name.startswith("._"))
            elif _OTHER_IMAGES.fullmatch(file.suffix):  # to leave it out would lose a row
                raise ValueError(f"cannot read {file} as an image; save it as PNG or JPEG")
            else:  # One with no suffix is read, or else refused by name.
                (found if is_image(file) or not file.suffix else others).append(file)
    if others:
        names = sorted(_id(file.relative_to(path)) for file in others)
        warnings.warn(f"left out as hidden, or as no images: {listing(names)}", stacklevel=1)
    if not found:
        raise ValueError(f"{path} holds no images")
    return sorted(found, key=natural)


def read_found(path: Path, images: list[Path], selection: Selection) -> Iterator[Data]:
    """What `find_images` found at `path`. An image's label is the subfolder that it lies under."""
    is_folder, labels = path.is_dir(), None
    ids = [_id(image.relative_to(path) if is_folder else image) for image in images]
    if selection.label is not None:
        for image in (i for i, n in zip(images, ids, strict=True) if not is_folder or "/" not in n):
            raise ValueError(
                f"{image} has no class; name a folder with a subfolder for each class, or a file "
                "that lists the paths and the labels"
            )
        labels = np.array([name.partition("/")[0] for name in ids])
        tops = sorted({*labels.tolist()})
        if {*map(str.lower, tops)} <= _SPLITS and all(name.count("/") > 1 for name in ids):
            raise ValueError(f"{path} holds the splits {listing(tops)} of a data set; name one")
    whole = Data(Origin(path, ids, "image"), x=images, labels=labels, paths=np.array(ids))
    return (whole[start : start + BATCH_ROWS] for start in range(0, len(ids), BATCH_ROWS))


def path_column(lists: list[Path], selection: Selection) -> str:
    """The usual name that the list's header has."""
    for name in (*_PATH_COLUMNS, "image"):
        try:
            next(read_shards(lists, replace(selection, texts=(name,), features=(name,))), None)
        except MissingColumn as error:
            if error.name != name:
                raise
            present = error.present
        else:
            return name
    raise ValueError(
        f"{lists[0]} has no column {PATH!r}; it has {listing(present)}. Name the column of the "
        "images' paths with --features"
    )


def listed(data: Data) -> Data:
    """A list's texts as images, whose paths start at the list's folder."""
    assert data.texts is not None
    ids = [_id(posixpath.normpath(text.replace("\\", "/"))) for text in data.texts]
    images = [data.origin.path.parent / text.replace("\\", "/") for text in data.texts]
    for row, image in enumerate(images):
        if not os.path.isfile(image):
            raise ValueError(
                f"{data.origin[row]}: there is no image {data.texts[row][:200]!r}; a path starts "
                "at the list's own folder"
            )
    return replace(data, x=images, texts=None, paths=np.array(ids))


def _id(path: Path | str) -> str:
    """macOS stores an accent apart from its letter, which is not how anyone types it."""
    text = os.fsencode(Path(path).as_posix()).decode(errors="backslashreplace")
    return unicodedata.normalize("NFC", text)
