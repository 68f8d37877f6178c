"""The types of the keywords, and their values as a command line spells them."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from onnx_qat.errors import InvalidOptionError

PathLike: TypeAlias = str | os.PathLike[str]
"""The path of a file or a folder."""

Setting: TypeAlias = str | float | Sequence[str | float]
"""What the flag takes as text, or the number or the list that this spells."""

Assignments: TypeAlias = str | Sequence[str] | Mapping[str, Setting]
"""A dictionary, or its items as `NAME=VALUE`."""


def spelled(keyword: str, value: Any) -> bool | str | list[str]:
    """Returns a keyword's value as a switch, a word or several words."""
    value = _plain(value)
    if isinstance(value, bool):
        return value
    if isinstance(value, Mapping):
        return [f"{name}={_word(keyword, own)}" for name, own in value.items()]
    if isinstance(value, list | tuple):
        return [_word(keyword, own) for own in value]
    return _word(keyword, value)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _word(keyword: str, value: Any) -> str:
    value = _plain(value)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list | tuple):
        return ",".join(_word(keyword, own) for own in value)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, str | int | float):
        return str(value)
    raise InvalidOptionError(f"`{keyword}` cannot take a {type(value).__name__}")
