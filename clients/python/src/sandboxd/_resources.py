"""One command's resource limits, niceness and processors, and the parameter that they make."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TypedDict

from ._connection import Json

Limit = int | tuple[int | None, int | None] | None


class Resources(TypedDict, total=False):
    """What `ulimit`, `nice` and `taskset` set. A command gets no more than the daemon has itself."""

    limits: Mapping[str, Limit]
    """By the name of an `RLIMIT_` constant, such as `nofile`: one value, or the soft and the hard one.

    None and `resource.RLIM_INFINITY` are no limit.
    """
    nice: int
    cpus: Iterable[int]
    """The numbers of the processors to run on."""


def parameter(resources: Resources | None) -> Json | None:
    """Unknown keys are left for the daemon to refuse."""
    if not resources:
        return None
    limits = [_limit(name, value) for name, value in resources.get("limits", {}).items()]
    return {**resources, "limits": limits, "cpus": list(resources.get("cpus", ()))}


def _limit(name: str, value: Limit) -> Json:
    soft, hard = (None if part == -1 else part for part in (value if isinstance(value, tuple) else (value, value)))
    return {"resource": name, "soft": soft, "hard": hard}
