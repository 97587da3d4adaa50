"""CSV and TSV, as people save them.

pyarrow parses the cells, all as text. We find the header and the ends of the rows, since
pyarrow gives no line numbers, and lets a quote that is never closed swallow the rows below it. The
separator follows from the header alone, so that no row changes how another is read.
"""

import itertools
import re
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from functools import cache, partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from refimpl import limits
from refimpl.dispatch import Array
from refimpl.inputs.printed import NumberParser, is_number, is_prose, vector_length
from refimpl.inputs.spelling import label_key
from refimpl.io.cells import Cells, plain
from refimpl.io.files import Line, Passage, lines_of, partition, read_passages, suffix
from refimpl.io.selection import BATCH_ROWS, Names, Origin, Selection, fold

_TOP_LINES = 200
_MOST_THREADS = 8
_BLANK = ' \t\n"\xa0\u3000'
_ESCAPES = {'\\"': '""', "\\\\": "\\"}


class _Syntax:
    """A cell is in quotes, perhaps with spaces around them, or else does not start with one.

    `row` matches one row, which may run over lines. `simple_rows` matches rows of one line each
    that pyarrow reads as they stand.
    """

    def __init__(self, separator: str, backslash_quotes: bool) -> None:
        self.separator, self.backslash_quotes = separator, backslash_quotes
        sep, pad = rf"\x{ord(separator):02x}", "" if separator == " " else " *+"
        other, escape = (r'[^"\\]*+', r'(?s:\\.|"")') if backslash_quotes else ('[^"]*+', '""')
        quoted, bare = f'"{other}(?:{escape}{other})*"', rf'(?!{pad}")[^{sep}\n]*+'
        self._cell = re.compile(rf"(?:{pad}({quoted}){pad}|({bare}))[{sep}\n]")
        cell = f"(?:{pad}{quoted}{pad}|{bare})"
        self.row = re.compile(rf'[^"\n]*+\n|{cell}(?:{sep}{cell})*\n')
        escapes = r"\\" * backslash_quotes
        simple = rf'(?:"(?:[^"\n{escapes}]|"")*"|[^"\n{sep}]*)'
        self.simple_rows = rf"^(?:{simple}[{sep}\n])*$"

    def rows(self, number: int, text: str) -> tuple[list[Line], Line]:
        """The whole rows of a text that starts on this line, and what is left over."""
        rows, at = [], 0
        while row := self.row.match(text, at):
            rows.append((number, row[0]))
            number, at = number + row[0].count("\n"), row.end()
        return rows, (number, text[at:])

    def split(self, row: str) -> list[str]:
        """The cells, each in standard quoting."""
        if '"' not in row:
            return row[:-1].split(self.separator)
        cells = self._cell.findall(row)
        if self.backslash_quotes:
            return [bare or re.sub(r'\\[\\"]', lambda m: _ESCAPES[m[0]], q) for q, bare in cells]
        return [bare or quoted for quoted, bare in cells]


_syntax = cache(_Syntax)


class _Header(NamedTuple):
    """A row at the top of a file, split as if it were the header."""

    line: int
    start: int
    text: str
    syntax: _Syntax
    cells: list[str]
    names: list[str]


def read(
    path: Path, file: IO[bytes], selection: Selection, parser: NumberParser
) -> Iterator[Cells]:
    passages = read_passages(path, file, selection.dialect.encoding)
    for top in passages:
        if header := _header(path, top, selection):
            break
    else:  # Spark writes empty shards.
        return
    limits.check_width(str(path), len(header.names) - len(selection.names))
    yield Cells(Origin(path, []), header.names, pa.nulls, typed=False)
    first = range(header.line + header.text.count("\n"), top[0].stop)
    below = top[1].decode()[header.start + len(header.text) :].encode()

    def quickly(lines: range, content: bytes) -> tuple[range, bytes, Cells | None]:
        origin = Origin(path, lines, "line")
        numbers = _numbers(origin, content, header, parser, selection.as_table)
        return lines, content, numbers or _regular(origin, content, header)

    def parse_all() -> Generator[tuple[range, bytes, Cells | None], None, None]:
        yield quickly(first, below)  # alone, since it shows which columns are the features
        if (second := next(passages, None)) is not None:
            from refimpl_common.threads import Threads  # which imports SciPy

            with closing(Threads(_MOST_THREADS)) as threads:
                yield from threads.map(quickly, itertools.chain([second], passages))

    number, left = 0, ""  # a row that may end in the next passage
    with closing(parse_all()) as parsed:
        for lines, content, cells in parsed:
            if left or cells is None:
                start = number if left else lines.start
                rows, (number, left) = header.syntax.rows(start, left + content.decode())
                kept = dict(_checked(path, rows, header, selection))
                origin = Origin(path, list(kept), "line")
                cells = _parse(origin, "".join(kept.values()).encode(), header)
            yield from map(cells.part, range(0, len(cells.origin.numbers), BATCH_ROWS))
            if len(left) > limits.LINE:
                break
    if left:
        what = f"a quote is out of place, or is not closed within {limits.LINE:,} characters"
        raise _fault(path, number, left, f"{what}; check the quotes")


def _header(path: Path, passage: Passage, selection: Selection) -> _Header | None:
    """The first line that names the columns asked for, or else the last above the first value."""
    dialect, text = selection.dialect, passage[1].decode()
    separators = dialect.separator or ("\t,;|" if suffix(path) == ".tsv" else ",;\t|")
    top = list(itertools.islice(_filled(passage, dialect.header_line or 1), _TOP_LINES))
    if top and (hint := re.fullmatch(r'"?sep=([\t -!#-~])"?\n', top[0][2])):  # Excel's own
        separators, top = dialect.separator or hint[1], top[1:]
    if not top:
        return None
    roles = (selection.label, selection.group, *selection.texts, *(selection.features or ())[:1])
    wanted = {fold(name) for name in roles if name is not None} - {*map(fold, partition(path))}

    def splits(place: tuple[int, int, str]) -> Iterator[_Header]:
        """Under the wrong separator, or in a title, quotes may be anywhere."""
        number, start, line = place
        for syntax in (_syntax(each, dialect.backslash_quotes) for each in separators):
            row = syntax.row.match(text, start)
            cells = syntax.split(row[0]) if row else [line]
            yield _Header(number, start, row[0] if row else line, syntax, cells, _trimmed(cells))

    def names_them(row: _Header) -> bool:
        return bool(wanted) and wanted <= set(map(fold, row.names))

    def split(place: tuple[int, int, str]) -> _Header:
        return max(splits(place), key=lambda row: (names_them(row), len(row.names)))

    def is_words(row: _Header) -> bool:
        return not any(is_number(name) or vector_length(name) for name in row.names)

    if dialect.header_line:
        return split(top[0])
    header = next(filter(names_them, map(split, top)), None) if wanted else None
    if header is None:
        first = split(top[0])
        last = [first, *itertools.takewhile(is_words, map(split, top[1:]))][-1]
        # A line that would fit under the first may be a bad row, so it is never the header.
        fits = len(last.names) <= (len(first.names) if last.syntax is first.syntax else 1)
        header = first if fits else last
    is_row, width = _row_test(path, header, selection), len(header.names)
    for place, below in itertools.pairwise(top):
        if (number := place[0]) >= header.line:
            break
        # In one column anything could be a row, so a title is a comment or has a gap below it.
        is_title = width == 1 and (place[2][0] == "#" or below[0] > number + 1)
        if not is_title and any(is_row(row.cells) for row in splits(place)):
            raise ValueError(
                f"{path}: line {number} looks like a row, but stands above the header on line "
                f"{header.line}; move the header to the top, or if all above it is a title, pass "
                f"--header-line {header.line}"
            )
    return header


def _filled(passage: Passage, first: int) -> Iterator[tuple[int, int, str]]:
    """From line `first` on, the number, the offset and the text of each that is not empty."""
    start = 0
    for number, line in lines_of(passage):
        if number >= first and line.strip(',;|" \t\n'):
            yield number, start, line
        start += len(line)


def _row_test(path: Path, header: _Header, selection: Selection) -> Callable[[list[str]], bool]:
    """It must hold for every line that could be read as a row, so it asks as little as it can."""
    names, width = Names(path, header.names), len(header.names)
    classes = set(map(label_key, selection.classes))
    label = names.matches(selection.label) if selection.label and classes else []
    others = [
        n
        for n in (selection.label, selection.group, selection.owner, *selection.ignore)
        if n is not None
    ]
    features = set(range(width)).difference(*map(names.matches, others))

    def is_row(cells: list[str]) -> bool:
        if not len(_trimmed(cells)) <= width <= len(cells):
            return False
        numeric = (re.search(r"\d", cells[i]) and not is_prose(cells[i], False) for i in features)
        is_labelled = all(label_key(cells[i].strip(_BLANK)) in classes for i in label)
        # A table's row may hold categories alone, but a title fills few of its cells.
        is_full = selection.as_table and (bool(label) or len(_trimmed(cells)) == width > 1)
        return is_labelled and (
            not selection.rows or bool(selection.texts) or is_full or any(numeric)
        )

    return is_row


def _checked(
    path: Path, rows: Iterable[Line], header: _Header, selection: Selection
) -> Iterator[Line]:
    """Each row that is not empty, with the header's number of cells, in standard quoting."""
    separator, width = header.syntax.separator, len(header.names)
    is_row = _row_test(path, header, selection)
    could_be_row = (width == 1 and bool(selection.texts)) or all(map(is_number, header.names))
    for number, text in rows:
        # A pair of quotes is how an empty cell alone in its row is written.
        is_empty = not text.strip(_BLANK + separator) and not (width == 1 and '"' in text)
        if selection.every_row and (width == 1 or (is_empty and separator in text)):
            text = separator.join(['""'] * width) + "\n" if is_empty else text
        elif is_empty:
            continue
        elif text == header.text:  # Files that were joined end to end repeat their header.
            # With the labels apart, a row that is taken for a header leaves a label over.
            if could_be_row and not selection.labels_apart:
                what = "delete the line, or if it is a row, rename a column"
                raise ValueError(f"{path}, line {number} repeats the header; {what}")
            continue
        if '"' in text or text.count(separator) != width - 1:
            cells = header.syntax.split(text)
            if text.count("\n") > 1 and _holds_rows(text, cells, header, is_row, selection):
                count = text.count("\n")
                what = f"a quote stays open over {count} lines that look like rows of their own"
                raise _fault(path, number, text, f"{what}; check the quotes")
            if len(cells) < width or _trimmed(cells[width:]):
                raise _fault(path, number, text, _wrong_length(cells, header))
            text = separator.join(cells[:width]) + "\n"
        yield number, text


def _holds_rows(
    text: str,
    cells: list[str],
    header: _Header,
    is_row: Callable[[list[str]], bool],
    selection: Selection,
) -> bool:
    """A stray quote may be closed by another row's, as in 5", and swallow the rows between."""
    lines, separator = text.split("\n")[:-1], header.syntax.separator
    if '\\"' in lines[0] and _syntax(separator, True).row.fullmatch(f"{lines[0]}\n"):
        return True
    # NumPy wraps a long vector over lines, each of which looks like a row.
    one_vector = r'"[a-z]*\(?\[+[^][]*\]+[^][\n]*'
    if all(re.fullmatch(one_vector, c) and vector_length(c) for c in cells if "\n" in c):
        return False
    rows = sum(is_row(line.split(separator)) for line in lines)
    if (selection.rows and not selection.texts) or (selection.label and selection.classes):
        return rows > 1
    return len(header.names) > 1 and rows > max(2, len(lines) / 2)


def _wrong_length(cells: list[str], header: _Header) -> str:
    if len(cells) < len(header.names):
        what = f"column {header.names[len(cells)]!r} is missing"
    else:
        what = f"{(cells := _trimmed(cells))[-1][:40]!r} stands in a column with no name"
    return (
        f"{len(cells)} cells, but the header on line {header.line} has {len(header.names)}, so "
        f"{what}; name every column, and quote cells that hold {header.syntax.separator!r}. If the "
        "header or the separator is another, pass --header-line or --separator"
    )


def _fault(path: Path, number: int, text: str, what: str) -> ValueError:
    if '\\"' in text:
        what += ". If a backslash escapes each quote, as Spark writes CSV, pass --backslash-quotes"
    return ValueError(f"{path}, line {number}: {what}")


def _regular(origin: Origin, content: bytes, header: _Header) -> Cells | None:
    """The cells as `_checked` would give them, at one go, or None if a line may need it."""
    if header.text.encode() in content or (
        b'"' in content and not _all_match(pa.array([content]), header.syntax.simple_rows)
    ):
        return None
    try:
        cells = _parse(origin, content, header)
    except pa.ArrowInvalid:
        return None
    blank = _BLANK + header.syntax.separator
    if len(firsts := pc.utf8_trim(cells.stored(0), blank)) != len(origin.numbers):
        return None
    is_filled = _all_match(firsts, ".") or all(
        line.strip(blank) for line in content.decode()[:-1].split("\n")
    )
    return cells if is_filled else None


def _numbers(
    origin: Origin, content: bytes, header: _Header, parser: NumberParser, as_table: bool
) -> Cells | None:
    """As `_regular`, for rows of numbers, on which `read_csv` is slower than pandas.

    The bytes are viewed as strings that are by turns a cell and a separator. All but the features
    are marked as null, so that one cast reads those where they lie.
    """
    rows, width = len(origin.numbers), len(header.names)
    columns, mark = parser.columns, parser.mark  # once, since another thread may change them
    # The first point must be seen as text, since it settles the decimal mark.
    if not (rows and columns) or parser.has_commas or (not (mark or as_table) and b"." in content):
        return None
    if is_number(header.names[columns[0]]) and header.text.encode() in content:
        return None
    data = np.frombuffer(content, np.uint8)
    ends = np.flatnonzero((data == ord(header.syntax.separator)) | (data == ord("\n")))
    if len(ends) != rows * width or (data[ends[width - 1 :: width]] != ord("\n")).any():
        return None
    offsets = np.zeros(2 * len(ends) + 1, np.int32)
    offsets[1::2], offsets[2::2] = ends, ends + 1
    view = partial(pa.StringArray.from_buffers, 2 * len(ends), *map(pa.py_buffer, (offsets, data)))
    is_feature = np.zeros(2 * width, bool)
    is_feature[places := 2 * np.array(columns)] = True

    def texts(which: Array) -> pa.Array:
        return view().take((2 * width * np.arange(rows)[:, None] + 2 * which).ravel())

    if b'"' in content and not _all_match(
        texts(np.flatnonzero(~is_feature[::2])), r'^(?:"[^"\\]*"|[^"]*)$'
    ):
        return None
    valid = pa.py_buffer(np.packbits(np.tile(is_feature, rows), bitorder="little"))
    try:
        floats = np.frombuffer(view(valid).cast(pa.float64()).buffers()[1], count=2 * len(ends))
    except pa.ArrowInvalid:
        parser.columns = []  # The rest is likely to be so too, and a cast fails slowly.
        return None
    with np.errstate(all="ignore"):
        x = floats.reshape(rows, -1).take(places, axis=1)
        x = x if as_table else x.astype(np.float32)
    column = cache(lambda i: pc.ascii_trim(texts(np.array(i)), '"'))
    return Cells(origin, header.names, column, False, x=x) if np.isfinite(x).all() else None


def _parse(origin: Origin, content: bytes, header: _Header) -> Cells:
    names = list(map(str, range(len(header.names))))
    types = dict.fromkeys(names, pa.string())
    table = pyarrow.csv.read_csv(
        pa.BufferReader(content or b"\n"),
        pyarrow.csv.ReadOptions(column_names=names, block_size=len(content) + 1, use_threads=False),
        pyarrow.csv.ParseOptions(delimiter=header.syntax.separator, newlines_in_values=True),
        pyarrow.csv.ConvertOptions(column_types=types, check_utf8=False),
    )
    separator = header.syntax.separator
    return Cells(origin, header.names, lambda i: plain(table.column(i)), False, separator=separator)


def _all_match(texts: pa.Array, pattern: str) -> bool:
    return bool(pc.match_substring_regex(texts, pattern).false_count == 0)


def _trimmed(cells: list[str]) -> list[str]:
    """Without their quotes, and without the empty ones that spreadsheets leave at the end."""
    cells = [(c[1:-1].replace('""', '"') if c[:1] == '"' else c).strip() for c in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells
