"""Reading an image as a viewer shows it: upright, in RGB, and on white."""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from refimpl.dispatch import Array
from refimpl.embedding.models import Preparation, loading

SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
SUFFIXES |= {".pbm", ".pgm", ".ppm"}
MOST_PIXELS = 80_000_000
_CHANNELS = ((), (1,), (3,), (4,))
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")  # EPS would run a program


class Picture(NamedTuple):
    source: Any
    name: str
    size: int
    """The side of the square that the model sees. It follows from this image's own size."""
    preparation: Preparation

    def pixels(self) -> Array:
        """Channels first, and standardised. The whole image is squeezed in, not cropped."""
        from PIL import Image, ImageOps

        with _opened(self.source, self.name) as image:
            image = ImageOps.exif_transpose(image)
            if image.mode.startswith("I"):  # 16 bits, which `convert` would clip at 255
                image = Image.fromarray(np.uint8(np.clip(np.asarray(image) / 257, 0, 255).round()))
            if image.has_transparency_data:
                white = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(white, image.convert("RGBA"))
            square = (self.size, self.size)
            image = image.convert("RGB").resize(square, Image.Resampling.BICUBIC, reducing_gap=3)
        _, mean, deviation = self.preparation
        return ((np.asarray(image) / 255 - mean) / deviation).astype(np.float32).transpose(2, 0, 1)


def pictures(items: list[Any], preparation: Preparation) -> list[Picture]:
    """This reads only the headers, so that most bad files are refused before any work is done."""
    with loading("an image"):
        importlib.import_module("PIL")
    found = []
    for i, item in enumerate(items):
        name = os.fspath(item) if isinstance(item, str | os.PathLike) else f"image {i}"
        with _opened(item, name) as image:
            longer = max(image.size)
            if image is item:  # two threads must not both decode it
                image.load()
        side = next((side for side in preparation.sides if longer <= side), preparation.sides[-1])
        found.append(Picture(item, name, side, preparation))
    return found


def probes(side: int, preparation: Preparation) -> list[Picture]:
    """Public images, on which a model is tried: patches of colour, from coarse to fine."""
    rng = np.random.RandomState(0)  # whose stream never changes
    grids = (rng.randint(256, size=(cells, cells, 3), dtype=np.uint8) for cells in (2, 4, 8, 32))
    return [Picture(grid, "a probe", side, preparation) for grid in grids]


def holds_images(items: list[Any]) -> bool:
    """By the type of the first."""
    first = items[0] if items else None
    is_pil = any(kind.__module__ == "PIL.Image" for kind in type(first).__mro__)
    return is_pil or isinstance(first, os.PathLike) or getattr(first, "ndim", 0) > 1


def refuse_as_texts(items: list[Any], surely_texts: bool) -> None:
    """A model would learn from the files' names, and might even seem to work."""
    if holds_images(items):
        raise TypeError("this embedder reads texts, but it was given images")
    names = [text for text in items if isinstance(text, str) and _is_image_name(text)]
    if 2 * len(names) > len(items) and (not surely_texts or os.path.isfile(names[0])):
        raise ValueError(
            f"these texts are the paths of images, such as {names[0]!r:.200}; to embed the images, "
            "use --images (in Python, Embedder(images=True))"
        )


def _is_image_name(text: str) -> bool:
    return text[text.rfind(".") :].lower() in SUFFIXES


@contextmanager
def _opened(source: Any, name: str) -> Iterator[Any]:
    from PIL import Image

    is_path = isinstance(source, str | os.PathLike)
    if not is_path and not isinstance(source, Image.Image):
        array = np.asarray(source)
        if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in _CHANNELS:
            raise TypeError(
                f"{name} must be a path, a PIL image, or a uint8 array of shape (height, width) or "
                f"(height, width, channels), not {array.dtype} of shape {array.shape}"
            )
        source = Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
    try:
        with Image.open(source, formats=_FORMATS) if is_path else nullcontext(source) as image:
            if not 0 < image.width * image.height <= MOST_PIXELS:
                size = f"{image.width:,} × {image.height:,}"
                raise ValueError(f"it has {size} pixels, and the limit is {MOST_PIXELS:,}")
            if image.mode == "F":
                raise ValueError("its pixels are floats, with no known range; save it in 8 bits")
            yield image
    except MemoryError:
        raise
    except Exception as error:  # a decoder may raise anything
        raise ValueError(f"cannot read {name} as an image: {error}") from error
