"""What a reader is asked for, and what it returns."""

from dataclasses import dataclass

from refimpl.dispatch import Array


@dataclass(frozen=True)
class Request:
    """Names of columns in a CSV file, or of arrays in an .npz file."""

    label: str | None = None
    text: str | None = None
    group: str | None = None
    """Says whose row it is: a private fit's groups, or a store's ids."""
    features: tuple[str, ...] | None = None
    """By default, every column that has no other role and is not ignored."""
    ignore: tuple[str, ...] = ()
    ignore_if_present: tuple[str, ...] = ()


@dataclass(frozen=True)
class Data:
    """Either `x` or `texts`, and whichever other columns were asked for."""

    x: Array | None = None
    feature_names: tuple[str, ...] | None = None
    texts: list[str] | None = None
    labels: Array | None = None
    groups: Array | None = None
    lines: list[int] | None = None
    """The line on which each row starts, in a text file."""

    def place(self, row: int) -> str:
        return f"row {row}" if self.lines is None else f"line {self.lines[row]}"


def listing(names: list[str]) -> str:
    shown = ", ".join(repr(name[:40]) for name in names[:8])
    return shown + (f" and {len(names) - 8} more" if len(names) > 8 else "")
