"""The public bounds and categories of --columns, as an estimator's `columns`."""

import os
import re
from pathlib import Path
from typing import Any

from refimpl.inputs.spelling import number
from refimpl.io.files import read_text

_FORMS = "write bounds as age=18..90, and categories as plan=free,paid or plan='a, b|c'"


def declarations(words: list[str]) -> dict[str, Any]:
    """Each word is a declaration, or a file with one on each line."""
    found: dict[str, Any] = {}
    for word in words:
        lines = read_text(Path(word)).splitlines() if os.path.isfile(word) else [word]
        for line in (line for line in map(str.strip, lines) if line and line[0] != "#"):
            name, _, value = map(str.strip, line.partition("="))
            if name in found:
                raise ValueError(f"--columns declares {name!r} twice")
            found[name] = _declared(line, value)
    return found


def _declared(line: str, value: str) -> tuple[str, str] | list[str]:
    if bounds := re.fullmatch(r"([^,|]+?)\.\.([^,|]+)", value):
        return bounds[1], bounds[2]
    categories = [name.strip() for name in value.split("|" if "|" in value else ",")]
    if len(categories) < 2:
        raise ValueError(f"--columns {line[:80]!r} is neither a file nor a declaration; {_FORMS}")
    numbers = [number(name.strip("()[]")) for name in categories]
    if len(numbers) == 2 and None not in numbers and "|" not in value and {*numbers} != {0, 1}:
        raise ValueError(
            "--columns {0!r} is ambiguous; write {1}..{2} for bounds, or '{1}|{2}' for two "
            "categories".format(line, *numbers)
        )
    return categories
