"""Frozen dataclasses back from the JSON that `dataclasses.asdict` gives."""

import dataclasses
import types
import typing
from typing import Any


def from_json[T](kind: type[T], fields: Any, source: object) -> T:
    """A field that the file lacks takes its default, so older files open after one is added."""
    try:
        return _build(kind, fields)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{source} does not describe a {kind.__name__}: {str(error).rstrip('.')}. "
            "Restore the original file, or upgrade uniaction-jax if it is newer."
        ) from error


def _build(kind: Any, value: Any) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None and type(None) in arguments else _build(arguments[0], value)
    if origin is tuple:
        kinds = arguments[:1] * len(value) if arguments[-1] is Ellipsis else arguments
        return tuple(_build(*pair) for pair in zip(kinds, value, strict=True))
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        return kind(**{key: _build(hints.get(key), item) for key, item in dict(value).items()})
    if kind in (int, float, bool, str) and not isinstance(
        value, (int | float) if kind is float else kind
    ):
        raise TypeError(f"{value!r} is no {kind.__name__}")
    return value
