"""Tensors as text. What could be read in two ways is refused.

Each step takes the whole text and keeps its lines, so a long file is quick and an error has its place.
"""

import logging
import re
import reprlib

import numpy as np

from systola.errors import InputError
from systola.graph.model import Tensor
from systola_cli.inputs import reals

LIMIT = 1 << 26

_NUMBER = r"[+-]?+(?:(?:[0-9]++\.?+[0-9]*+|\.[0-9]++)(?:e[+-]?+[0-9]++)?+|inf(?:inity)?+|nan)"
_NUMBERS = re.compile(rf"\s*+(?:{_NUMBER}(?:\s++|\Z))*+", re.IGNORECASE)
_COMMENT = re.compile(r"#(?![^\s#]).*")
"""Not a spreadsheet's #N/A."""
_QUOTED = re.compile(r'"([^",;\n]*+)"')
_EMPTY_CELL = re.compile(r"(?:[,;\n][ \t]*+[,;]|\t *+\t)(?=[ \t]*+[^\s,;])")
_GROUPED_BY_SPACE = re.compile("[\u00a0\u202f\u2009](?<=[0-9].)[0-9]{3}(?![0-9])")
_GROUPED_BY_POINT = re.compile(r"(?<![0-9.])[1-9][0-9]{0,2}(?:\.[0-9]{3})++(?![0-9])")
_TIGHT_COMMA = re.compile(r",(?<=[0-9],)[0-9]")
_SPACED = re.compile(r"[ \t](?<=\S.)[ \t]*+[^\s,]")
_ONE_A_LINE = re.compile(r"\s*+(?:[+-]?+[0-9]++(?:,[0-9]++(?:[eE][+-]?+[0-9]++)?+)?+ *+(?:\n\s*+|\Z))*+")
_WORD = re.compile(r"\S++")
_TWO_READINGS = (
    "has a comma that could part two values or lie within one; "
    "write decimals with a point, and part all values alike, such as with a comma and a space"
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


def _error(text: str, position: int, problem: str) -> InputError:
    """`text` starts with a line end, so that its first line is like the others."""
    line, start = text.count("\n", 0, position + 1), max(text.rfind(gap, 0, position + 1) for gap in " \t\n")
    word = _WORD.search(text, start)
    return InputError(f"line {line}: {reprlib.repr(word and word[0])} {problem}")


def _check_separators(text: str, size: int) -> None:
    if found := _EMPTY_CELL.search(text):
        raise _error(text, found.end() - 1, "is beside an empty cell; every value must be given")
    grouped = _GROUPED_BY_SPACE.search(text)
    if ";" in text and "." in text and "." not in _GROUPED_BY_POINT.sub("", text):
        grouped = _GROUPED_BY_POINT.search(text)
    if grouped:
        raise _error(text, grouped.start(), "may have a thousands separator; write the numbers without them")
    if ";" in text or "." in text or not (comma := _TIGHT_COMMA.search(text)):
        return
    if _SPACED.search(text) or (_ONE_A_LINE.fullmatch(text) and len(text.split()) % size == 0):
        raise _error(text, comma.start(), _TWO_READINGS)


def _spaced(text: str, size: int) -> str:
    """Only the numbers, with white space between them. Where semicolons part them, a comma is a point."""
    text = "\n" + text.replace("\r\n", "\n").replace("\r", "\n").replace("\N{MINUS SIGN}", "-")
    text = _QUOTED.sub(r"\1", _COMMENT.sub("", text))
    if "[" in text or "{" in text:
        # A program wrote this, so its commas part values.
        text = text.translate(str.maketrans("[]{},", "     "))
    _check_separators(text, size)
    text = text.replace(",", "." if ";" in text else " ").replace(";", " ")
    numbers = _NUMBERS.match(text)
    assert numbers is not None
    if numbers.end() < len(text):
        raise _error(text, numbers.end(), "is no decimal number; give only values, and comments after '# '")
    return text


def _check_layout(text: str, count: int, tensor: Tensor) -> None:
    """A header or a column of labels can happen to add up to whole samples."""
    size, wanted = (
        tensor.size,
        f"a sample of the input {tensor.name!r} has {tensor.size:,} (shape {tensor.shape})",
    )
    if count % size or not count:
        raise InputError(f"has {count:,} values, but {wanted}")
    first = text.lstrip().partition("\n")[0].split()
    width = len(first)
    if count == size or width in (1, count) or {len(row.split()) for row in text.split("\n")} - {0, width}:
        return
    if width % size and size % width:
        raise InputError(
            f"has rows of {width:,} values, but {wanted}; remove any column of labels or numbers"
        )
    may_be_header = width > 2 and width % size == 0
    if may_be_header and first in ([str(column + start) for column in range(width)] for start in (0, 1)):
        raise InputError(
            "the first row could be a sample or the columns' numbers; start a header with '# ', "
            "or give such a sample in a file of its own"
        )


def _codes(values: np.ndarray, tensor: Tensor) -> np.ndarray:
    limits = np.iinfo(tensor.dtype)
    # Beyond this, float64 has not kept the number exactly.
    exact = np.abs(values) < 2**53
    wrong = ~(exact & (limits.min <= values) & (values <= limits.max) & (values == np.rint(values)))
    if wrong.any():
        index = int(wrong.argmax())
        remedy = "; for real values or pixels, give --mean and --scale" if tensor.quantization else ""
        raise InputError(
            f"value {index + 1:,} is {values.flat[index]:.17g}, "
            f"but the input {tensor.name!r} takes {tensor.dtype}{remedy}"
        )
    return values.astype(tensor.dtype)


def _codes_if_whole(values: np.ndarray, text: str, tensor: Tensor) -> np.ndarray | None:
    if (tensor.scale, tensor.zero_point) == (1, 0) or (values != np.rint(values)).any():
        return None
    remedy = "if they are real values, give --scale 1 or name the file .tensor"
    # numpy.savetxt writes codes as floats too. If they are out of the real range, that is what they are.
    if any(mark in text for mark in ".eE") and not reals.saturating(values, tensor):
        raise InputError(
            "its values are whole numbers written as floats, so they could be codes or real values; "
            f"write codes as integers (fmt='%d' in numpy.savetxt), or {remedy}"
        )
    codes = _codes(values, tensor)
    _log.warning(f"text that holds only whole numbers is read as {tensor.dtype} codes; {remedy}")
    return codes


def stack(
    content: bytes, tensor: Tensor, normalisation: reals.Normalisation | None, source: str, *, real: bool
) -> np.ndarray:
    """With `real` or a `normalisation`, the values are real. Else integers are codes, and fractions real."""
    text = _spaced(decoded(content), tensor.size)
    words = text.split()
    _check_layout(text, len(words), tensor)
    values = np.array(words, np.float64).reshape(-1, *tensor.shape)
    if tensor.dtype.kind != "f" and not normalisation:
        if not tensor.quantization:
            return _codes(values, tensor)
        if not real and (codes := _codes_if_whole(values, text, tensor)) is not None:
            return codes
    return reals.to_input(values, tensor, normalisation or reals.Normalisation(), source)
