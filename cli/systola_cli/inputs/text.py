"""Tensors as text. What could be read in two ways is refused."""

import logging
import re
import reprlib
from dataclasses import dataclass

import numpy as np

from systola.errors import InputError
from systola.graph.model import Tensor
from systola_cli.inputs import reals

LIMIT = 1 << 26

_NUMBER = r"[+-]?+(?:(?:[0-9]++\.?+[0-9]*+|\.[0-9]++)(?:e[+-]?+[0-9]++)?+|inf(?:inity)?+|nan)"
_NUMBERS = re.compile(rf"\s*+(?:{_NUMBER}(?:\s++|\Z))*+", re.IGNORECASE)
_BRACKET = re.compile(r"[][(){}]")
_QUOTED = re.compile(r'"([^",;]*+)"')
_GAP = re.compile(r"(?:^|[,;])\s*+[,;]|\t *+\t")
_TIGHT_COMMA = re.compile(r"[0-9],[0-9]")
_SPACED = re.compile(r"[^\s,]\s++[^\s,]|,\s")
_COMMA_DECIMAL = re.compile(r"[+-]?+[0-9]++(?:,[0-9]++(?:e[+-]?+[0-9]++)?+)?+", re.IGNORECASE)
_GROUPED_BY_SPACE = re.compile(
    "[0-9][\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}][0-9]{3}(?![0-9])"
)

_log = logging.getLogger("systola")


def decoded(content: bytes) -> str:
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"this is not text in UTF-8 (at byte {error.start}); save it as UTF-8") from None
    if "\0" in text:
        raise InputError(f"this is not text in UTF-8 (at byte {content.index(0)}); save it as UTF-8")
    return text


@dataclass(frozen=True)
class _Line:
    number: int
    text: str
    bracketed: bool
    """So a program wrote it, and its commas part values."""

    @property
    def could_be_one_value(self) -> bool:
        return not self.bracketed and _COMMA_DECIMAL.fullmatch(self.text) is not None

    def error(self, problem: str) -> InputError:
        return InputError(f"line {self.number}: {problem}")

    def two_readings(self) -> InputError:
        return self.error(
            f"in {reprlib.repr(self.text)}, a comma could part two values or lie within one; "
            "write decimals with a point, and part all values alike, such as with a comma and a space"
        )


def _lines(text: str) -> list[_Line]:
    """Without comments, brackets, quotes, and the empty cells that end a row."""
    lines = []
    for number, line in enumerate(text.replace("\N{MINUS SIGN}", "-").splitlines(), 1):
        bare, brackets = _BRACKET.subn(" ", line.partition("#")[0])
        if bare := _QUOTED.sub(r"\1", bare).strip().rstrip(",; \t"):
            lines.append(_Line(number, bare, brackets > 0))
    return lines


def _values(line: _Line, *, semicolons: bool) -> str:
    """With white space between them. Where semicolons part the values, a comma is the decimal mark."""
    text = line.text
    if _GAP.search(text):
        raise line.error("a cell is empty; every value must be given")
    if _GROUPED_BY_SPACE.search(text):
        raise line.error("a number seems to have a space within it; write it without thousands separators")
    if (
        not (semicolons or line.bracketed or "." in text)
        and _TIGHT_COMMA.search(text)
        and _SPACED.search(text)
    ):
        raise line.two_readings()
    text = text.replace(",", "." if semicolons else " ").replace(";", " ")
    match = _NUMBERS.match(text)
    assert match is not None
    if match.end() < len(text):
        word = text[match.end() :].split(maxsplit=1)[0]
        raise line.error(
            f"{reprlib.repr(word)} is no decimal number; give only values, or start the line with #"
        )
    return text


def _check_layout(lines: list[_Line], rows: list[list[str]], tensor: Tensor) -> None:
    """A header, a column of labels or decimal commas can each happen to add up to whole samples."""
    count, size, width = sum(map(len, rows)), tensor.size, len(rows[0]) if rows else 0
    if count > len(lines) and len(lines) % size == 0 and all(line.could_be_one_value for line in lines):
        raise next(line for line in lines if "," in line.text).two_readings()
    wanted = f"a sample of the input {tensor.name!r} has {size:,} (shape {tensor.shape})"
    if count % size or not count:
        raise InputError(f"has {count:,} values, but {wanted}")
    if count == size or any(len(row) != width for row in rows):
        return
    if width % size and size % width:
        raise InputError(
            f"has rows of {width:,} values, but {wanted}; remove any column of labels or numbers"
        )
    may_have_header = width > 2 and len(rows) > 1 and width % size == 0
    if may_have_header and rows[0] in ([str(column + first) for column in range(width)] for first in (0, 1)):
        raise lines[0].error(
            "this could be a sample or the columns' numbers; start a header with #, "
            "or give such a sample in a file of its own"
        )


def _codes(values: np.ndarray, lines: list[_Line], rows: list[list[str]], tensor: Tensor) -> np.ndarray:
    limits = np.iinfo(tensor.dtype)
    # Beyond this, float64 has not kept the number exactly.
    exact = np.abs(values) < 2**53
    wrong = ~(exact & (limits.min <= values) & (values <= limits.max) & (values == np.rint(values)))
    if not wrong.any():
        return values.astype(tensor.dtype)
    index, ends = int(wrong.argmax()), np.cumsum([len(row) for row in rows])
    row = int(np.searchsorted(ends, index, "right"))
    remedy = "; for real values or pixels, give --mean and --scale" if tensor.quantization else ""
    raise lines[row].error(
        f"{reprlib.repr(rows[row][index - ends[row]])} is no {tensor.dtype}, "
        f"which the input {tensor.name!r} takes{remedy}"
    )


def stack(
    content: bytes, tensor: Tensor, normalisation: reals.Normalisation | None, source: str, *, real: bool
) -> np.ndarray:
    """With `real` or a `normalisation`, the values are real. Else integers are codes, and fractions real."""
    lines = _lines(decoded(content))
    semicolons = any(";" in line.text for line in lines)
    texts = [_values(line, semicolons=semicolons) for line in lines]
    rows = [text.split() for text in texts]
    _check_layout(lines, rows, tensor)
    values = np.array([word for row in rows for word in row], np.float64).reshape(-1, *tensor.shape)

    if tensor.dtype.kind != "f" and not normalisation:
        if not tensor.quantization:
            return _codes(values, lines, rows, tensor)
        same = (tensor.scale, tensor.zero_point) == (1, 0)
        if not real and not same and (values == np.rint(values)).all():
            remedy = "if they are real values, give --scale 1 or name the file .tensor"
            if any(re.search("[.eEfF]", text) for text in texts):
                raise InputError(
                    "its values are whole numbers written as floats, so they could be codes or real values; "
                    f"write codes as integers (fmt='%d' in numpy.savetxt), or {remedy}"
                )
            codes = _codes(values, lines, rows, tensor)
            _log.warning(f"{source} holds only integers, which are read as {tensor.dtype} codes; {remedy}")
            return codes
    return reals.to_input(values, tensor, normalisation or reals.Normalisation(), source)
