"""Numbers and vectors as programs print them. Each cell is read by what it holds itself."""

import re
from collections.abc import Iterator
from functools import partial
from numbers import Number

import pyarrow as pa
import pyarrow.compute as pc

NUMBER = r"[-+−]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
SHORTENED = r"\.\.\.|…"
SPARK_SPARSE = r"^\((?P<size>[0-9]{1,9}), ?(?P<indices>\[[^\]]*\]), ?(?P<values>\[[^\]]*\])\)$"
OTHER_SPARSE = r"^\{[^}]*\}/\d+$|^SparseVector\("
FEWEST_BARE = 8
"""Without brackets, a few numbers may be a date, or one number with commas."""

_NUMBER = re.compile(NUMBER)
_TOO_SHORT = re.compile(rf"[^\[({{]{{,{2 * FEWEST_BARE - 2}}}")
_PLAIN = r"[-+0-9.eE]+"
_COMMA_NUMBER = r"[-+−]?\d+(?:,\d+)?(?:[eE][-+]?\d+)?"
_CALLS = r"np\.\w+|tf\.Tensor|(?:Device|Wrapped)?[Aa]rray|tensor|matrix|(?:Dense|Half)?Vector"
_WRAPPING = "(?m)" + "|".join(
    [
        r"^ *\[\d+\] +",  # R starts each line with a position
        rf"\b(?:{_CALLS}|Decimal|list|c)\((?:'[fd]',)?",
        r"(?:,\s*)?\bshape=\([\d, ]*\)",
        r"""(?:,\s*)?\b(?:dtype|device|grad_fn|requires_grad|weak_type)=[\w.:'"<>]+""",
        r"<tf\.Tensor:|,\s*numpy=|\)>|Parameter containing:|\bFloat\d\d\[|::(?:vector|halfvec)",
        r"""[\[\](){}'"]""",
    ]
)


def is_number(value: object) -> bool:
    if isinstance(value, str):
        return bool(_NUMBER.fullmatch(value.strip().replace(",", ".")))
    return isinstance(value, Number)


def vector_length(value: object) -> int:
    """Of a cell that plainly holds a vector, as a list or as text; else 0."""
    if isinstance(value, dict):  # Spark's
        return int(value.get("size") or vector_length(value.get("values")))
    if isinstance(value, list):
        if len(value) == 1 and isinstance(value[0], list) and len(value[0]) > 1:
            return vector_length(value[0])
        return len(value) if any(map(is_number, value)) else 0
    if not isinstance(value, str) or _TOO_SHORT.fullmatch(value) or is_number(value):
        return 0
    if sparse := re.match(SPARK_SPARSE, value):
        return int(sparse["size"])
    bare = re.sub(_WRAPPING, " ", value)
    if not re.fullmatch(r"(?:[-+−0-9.eE,;|\s…]|nan|NaN|inf|null)*+", bare):
        return 0
    count = sum(map(is_number, re.split(r"[,;|\s]+", bare)))
    fewest = 1 if "[" in value or "{" in value else 2 if "(" in value else FEWEST_BARE
    return count if count >= fewest else 0


def is_prose(value: object, among_numbers: bool) -> bool:
    """Whether a cell holds someone's text, and not a slip such as NA in a column of numbers."""
    if not isinstance(value, str):
        return False
    bare = re.sub(
        rf"{_WRAPPING}|\b(?:nan|NaN|NA|None|null|[Ii]nf|[Tt]rue|[Ff]alse)\b", " ", value
    ).strip()
    words = re.findall(r"[^\W\d_]{2,}", bare)
    return len(words) > 1 or (bool(words) and (not among_numbers or len(words[0]) > 8))


def split(texts: pa.Array) -> pa.Array:
    """A list of each cell's numbers, still as text."""
    for mark in (", ", "; ", ",", ";"):  # Plain lists need one pass, and come out the same.
        is_plain = partial(pc.match_substring_regex, pattern=rf"^\[{_PLAIN}(?:{mark}{_PLAIN})*\]$")
        if pc.all(is_plain(texts[:1])).as_py() and pc.all(is_plain(texts)).as_py():
            return pc.split_pattern(pc.ascii_trim(texts, "[]"), mark)
    if pc.all(pc.match_substring_regex(texts, rf"^\[\s*{_PLAIN}(?:\s+{_PLAIN})*\s*\]$")).as_py():
        return pc.ascii_split_whitespace(pc.ascii_trim_whitespace(pc.ascii_trim(texts, "[]")))
    bare = pc.replace_substring_regex(texts, _WRAPPING, " ")
    # Where semicolons, bars, spaces or ", " part the numbers, a comma in one marks its decimals.
    spaced = pc.match_substring_regex(bare, rf"^\s*{_COMMA_NUMBER}(?:, {_COMMA_NUMBER})+\s*$")
    bare = pc.if_else(spaced, pc.replace_substring(bare, ", ", ";"), bare)
    by_mark = pc.or_(pc.match_substring(bare, ";"), pc.match_substring(bare, "|"))
    bare = pc.utf8_trim_whitespace(pc.utf8_rtrim(pc.utf8_trim_whitespace(bare), ",; "))
    bare = pc.if_else(pc.equal(bare, ""), None, bare)
    by_space = pc.match_substring_regex(bare, r"[\d.]\s+[-+−.\d]")
    bare = pc.if_else(by_mark, pc.replace_substring(bare, "|", ";"), bare)
    lists = pc.split_pattern(pc.replace_substring(bare, ", ", ","), ",")
    lists = pc.if_else(by_space, pc.utf8_split_whitespace(bare), lists)
    return pc.if_else(by_mark, pc.split_pattern(bare, ";"), lists)


def vectors(texts: list[str]) -> Iterator[pa.Array]:
    """Each text's numbers, as a file's would be read. One that cannot be read is null."""
    lists = split(pa.array(texts, pa.string()))
    numbers, start = NumberParser().parse(lists.flatten()), 0
    for length in pc.list_value_length(lists).fill_null(0).to_pylist():
        yield numbers[start : (start := start + length)]


class NumberParser:
    """Reads one file's numbers, in which a comma or a point marks the decimals, but never both.

    A cell's value follows from that cell: 1,234 and 1.234 are both below 2. The other cells only
    decide whether it is refused, as a number that may be in the thousands.
    """

    def __init__(self, mark: str | None = None) -> None:
        self.mark = mark
        self.has_commas = mark == ","
        """Whether any cell has had a decimal comma, even in a column that `parse` never sees."""
        self.columns: list[int] = []
        """The features' positions in the file, once they are known, for a reader's shortcut."""

    def parse(self, texts: pa.Array) -> pa.Array:
        """The numbers as float64, with a null for each that is refused."""
        try:
            numbers = texts.cast(pa.float64())
        except pa.ArrowInvalid:
            spelled = pc.replace_substring(pc.utf8_trim_whitespace(texts), "−", "-")
            if self._note_mark(spelled) == ",":
                # A point among decimal commas would separate thousands.
                spelled = pc.replace_substring(pc.replace_substring(spelled, ".", "?"), ",", ".")
            valid = pc.match_substring_regex(spelled, f"^{NUMBER}$")
            numbers = pc.if_else(valid, spelled, None).cast(pa.float64())
        else:
            if self.mark == ",":
                numbers = pc.if_else(pc.match_substring(texts, "."), None, numbers)
            elif not self.mark and pc.any(pc.match_substring(texts, ".")).as_py():
                self.mark = "."
        return numbers

    def _note_mark(self, texts: pa.Array) -> str | None:
        """1,234 decides nothing: its comma may separate thousands."""
        if self.mark is None:
            commas = texts.filter(pc.match_substring_regex(texts, r"^[-+]?\d*,\d+([eE].*)?$"))
            thousands = pc.match_substring_regex(commas, r"^[-+]?[1-9]\d{0,2},\d{3}$")
            points = pc.sum(pc.match_substring(texts, "."), min_count=0).as_py()
            if len(commas) > points and not pc.all(thousands).as_py():
                self.mark, self.has_commas = ",", True
            elif points:
                self.mark = "."
        return self.mark
