"""Writing a matplotlib figure to a file, whole or not at all."""

import importlib.util
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from refimpl import container

_SUFFIXES = (".png", ".svg", ".pdf")


def new_figure() -> Any:
    """Room for two panels. It does not touch pyplot, and so needs no screen."""
    from matplotlib.figure import Figure

    return Figure(figsize=(10, 4.8), layout="constrained")


def save(draw: Callable[[], Any], path: str | os.PathLike[str]) -> None:
    require_savable(path)
    with container.replacing(path) as file:
        draw().savefig(file, format=Path(path).suffix[1:].lower(), dpi=100)


def require_savable(path: str | os.PathLike[str]) -> None:
    """Raise if `save` would. Ask before work that takes minutes, or costs ε."""
    if Path(path).suffix.lower() not in _SUFFIXES:
        raise ValueError(f"a plot's name must end in one of {', '.join(_SUFFIXES)}")
    container.require_writable(path)
    if importlib.util.find_spec("matplotlib") is None:
        raise ModuleNotFoundError("a plot needs matplotlib; install refimpl's [plot] extra")
