"""Lists what a program may use of this package. It reads the source, so the adapters' frameworks need not be installed.

There is a line for each name, and a line `NAME: FACT` for each thing that a program may rely on about it.
"""

import ast
import importlib.metadata
from collections.abc import Iterator
from pathlib import Path

import griffe
from griffe import ParameterKind

REQUIRES = ": requires "
"""The one fact that may be dropped, and that a released name may not gain."""


def today() -> set[str]:
    package = griffe.load("sandboxd", search_paths=[Path(__file__).parent.parent / "src"], allow_inspection=False)
    distribution = importlib.metadata.distribution("sandboxd")
    extras = {f"extra {name}" for name in distribution.metadata.get_all("Provides-Extra", [])}
    entry_points = {f"entry point {it.group} {it.name} = {it.value}" for it in distribution.entry_points}
    return {*describe("sandboxd", package), *extras, *entry_points}


def breaks(released: set[str], now: set[str]) -> list[str]:
    gone = [f"gone: {line}" for line in released - now if REQUIRES not in line]
    demands = [f"new: {line}" for line in now - released if REQUIRES in line and line.split(REQUIRES)[0] in released]
    return sorted(gone + demands)


def describe(path: str, item: griffe.Object) -> Iterator[str]:
    yield path
    if isinstance(item, griffe.Function):
        yield f"{path}: is {'async' if 'async' in item.labels else 'callable'}"
        yield from (f"{path}: is a {label}" for label in item.labels & {"classmethod", "staticmethod"})
        yield from _signature(path, item)
    elif isinstance(item, griffe.Attribute):
        yield from _attribute(path, item)
    else:
        if isinstance(item, griffe.Class):
            bases = (base for ancestor in [item, *item.mro()] for base in ancestor.bases)
            names = (str(base).split("[")[0] for base in bases)
            yield from (f"{path}: is a {name}" for name in names if _is_error(item) or not _is_ours(item, name))
        for name, member in item.all_members.items():
            if _is_public(item, name, member):
                yield from describe(f"{path}.{name}", member.final_target if member.is_alias else member)


def _is_public(owner: griffe.Object, name: str, member: griffe.Object | griffe.Alias) -> bool:
    if name.startswith("_"):
        return owner.is_class and name.endswith("__") and member.is_function and name != "__post_init__"
    return owner.is_class or not member.is_alias or name in (owner.exports or [])


def _is_error(item: griffe.Class) -> bool:
    return item.name.endswith(("Error", "Warning"))


def _is_ours(item: griffe.Class, base: str) -> bool:
    """Such a base only lends its members, and may be rearranged."""
    return any(ancestor.name == base for ancestor in item.mro())


def _attribute(path: str, attribute: griffe.Attribute) -> Iterator[str]:
    value = attribute.value
    # A blocking method is made from its async twin, as in `run = _blocking(AsyncSandbox.run)`.
    if isinstance(value, griffe.ExprCall) and value.arguments and str(value.arguments[0]).startswith("Async"):
        yield f"{path}: is callable"
        yield from _signature(path, attribute.module[str(value.arguments[0])])
        return
    yield f"{path}: is an attribute"
    for node in ast.walk(ast.parse(str(attribute.annotation or value))):
        if isinstance(node, ast.Subscript) and ast.unparse(node.value) == "Literal":
            choices = (choice.value for choice in ast.walk(node.slice) if isinstance(choice, ast.Constant))
            yield from (f"{path}: can be {choice!r}" for choice in choices)


def _signature(path: str, function: griffe.Function | griffe.Alias) -> Iterator[str]:
    parameters = [parameter for parameter in function.parameters if parameter.name not in ("self", "cls")]
    for place, parameter in enumerate(parameters, 1):
        if parameter.kind is ParameterKind.var_positional:
            yield f"{path}: takes *args"
        elif parameter.kind is ParameterKind.var_keyword:
            yield f"{path}: takes **kwargs"
        else:
            if parameter.kind is not ParameterKind.keyword_only:
                yield f"{path}: takes {parameter.name} in place {place}"
            if parameter.kind is not ParameterKind.positional_only:
                yield f"{path}: takes {parameter.name}="
            if parameter.required:
                yield f"{path}{REQUIRES}{parameter.name}"


if __name__ == "__main__":
    print(*sorted(today()), sep="\n")
