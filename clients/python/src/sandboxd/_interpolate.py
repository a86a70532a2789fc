"""Compose's variables: `$NAME`, `${NAME}` with `-`, `+` or `?` and an optional colon before that, and `$$`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ._session import warn
from .errors import InvalidError

_START = re.compile(r"\$(?:\$|(?P<bare>[A-Za-z_]\w*)|\{)", re.ASCII)
_BRACED = re.compile(r"([A-Za-z_]\w*)(?:(:?)([-+?])(.*))?", re.ASCII | re.DOTALL)


def interpolate(value: Any, variables: Mapping[str, str]) -> Any:
    """Expands each string in parsed YAML, other than the keys."""
    if isinstance(value, dict):
        return {key: interpolate(item, variables) for key, item in value.items()}
    if isinstance(value, list):
        return [interpolate(item, variables) for item in value]
    return _expand(value, variables) if isinstance(value, str) else value


def _expand(text: str, variables: Mapping[str, str]) -> str:
    done = ""
    while found := _START.search(text):
        done, text = done + text[: found.start()], text[found.end() :]
        if found[0] == "${":
            end = _closing_brace(text)
            done, text = done + _look_up(text[:end], variables), text[end + 1 :]
        else:
            done += _look_up(found["bare"], variables) if found["bare"] else "$"
    return done + text


def _closing_brace(text: str) -> int:
    depth = 1
    for brace in re.finditer("[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.start()
    raise InvalidError(f"`${{{text}` has no closing brace; write `$$` for a dollar sign")


def _look_up(expression: str, variables: Mapping[str, str]) -> str:
    if not (found := _BRACED.fullmatch(expression)):
        raise InvalidError(f"`${{{expression}}}` is not a variable; write `$$` for a dollar sign")
    name, colon, operator, word = found.groups()
    is_set = bool(variables.get(name)) if colon else name in variables
    if operator == "+":
        return _expand(word, variables) if is_set else ""
    if is_set:
        return variables[name]
    if operator == "-":
        return _expand(word, variables)
    if operator == "?":
        raise InvalidError(f"the variable {name} is not set: {_expand(word, variables)}")
    warn({"warnings": [f"the compose file's variable {name} is not set, so it is empty"]})
    return ""
