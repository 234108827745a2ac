"""Dataclasses as JSON values, and back with every type checked."""

import dataclasses
import enum
import reprlib
import typing
from typing import Any

import numpy as np

from systola.errors import InputError
from systola.graph.signatures import require
from systola.graph.validate import place


def encode(value: Any) -> Any:
    if isinstance(value, tuple):
        return [encode(item) for item in value]
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, np.generic):
        return value.item()
    if dataclasses.is_dataclass(value):
        return {field.name: encode(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return value


def _expect(condition: bool, value: Any, expected: str) -> None:
    if not condition:
        raise InputError(f"expected {expected}, found {reprlib.repr(value)}")


def decode(kind: Any, value: Any) -> Any:
    """The value of type `kind` that `encode` turned into `value`."""
    if kind is Any:
        return value
    if kind is int:
        _expect(type(value) is int and abs(value) < 2**63, value, "an integer")
        return value
    if kind is float:
        return value if type(value) is float else float(decode(int, value))
    if kind in (str, bool):
        _expect(type(value) is kind, value, f"a {kind.__name__}")
        # JSON can spell half a surrogate pair, which no file or terminal takes.
        return value.encode(errors="replace").decode() if kind is str else value
    if dataclasses.is_dataclass(kind):
        return _decode_fields(kind, value)
    if isinstance(kind, enum.EnumType):
        members: dict[str, Any] = dict(kind.__members__)
        _expect(type(value) is str and value in members, value, f"one of {', '.join(members)}")
        return members[value]
    arguments = typing.get_args(kind)
    if typing.get_origin(kind) is tuple:
        _expect(type(value) is list, value, "a list")
        kinds = arguments[:1] * len(value) if ... in arguments else arguments
        _expect(len(value) == len(kinds), value, f"{len(kinds)} entries")
        return tuple(map(decode, kinds, value))
    if typing.get_origin(kind) is dict:
        _expect(type(value) is dict, value, "an object")
        return {decode(str, key): decode(arguments[1], item) for key, item in value.items()}
    optional, _ = arguments
    return None if value is None else decode(optional, value)


def _decode_fields(kind: Any, value: Any) -> Any:
    _expect(type(value) is dict, value, "an object")
    fields = {field.name: field for field in dataclasses.fields(kind)}
    for name, field in fields.items():
        require(name in value or field.default is not dataclasses.MISSING, f"{name!r} is missing")
    decoded = {}
    for name, item in value.items():
        require(name in fields, f"{name!r} is unknown; upgrade Systola")
        with place(name):
            decoded[name] = decode(fields[name].type, item)
    return kind(**decoded)
