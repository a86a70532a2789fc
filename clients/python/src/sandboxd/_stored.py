"""What the daemon stores for a user outside any sandbox: trust in projects, caches and named homes.

Each function makes one blocking call on a connection of its own.
"""

from __future__ import annotations

import contextlib
import os
import queue
from collections.abc import Callable
from typing import Any

from ._connection import Connection, Json
from ._discover import connect
from ._options import StrPath, inherited_settings
from ._results import Project, Pruned, StoredItem, parse


def show_project(workspace: StrPath = ".", *, socket: StrPath | None = None) -> Project:
    """Reads a workspace's `sbx.toml` and the files that it extends, for review."""
    variables = inherited_settings()["caller_env"]
    return parse(Project, call_once(socket, "show_project", workspace=_absolute(workspace), caller_env=variables))


def trust_project(project: Project, *, socket: StrPath | None = None) -> Project:
    """Trusts exactly what `show_project` returned. It raises `ConflictError` if that has changed since."""
    if not isinstance(project, Project):
        raise TypeError("`trust_project` takes what `show_project` returns, so that only reviewed content is trusted")
    variables = inherited_settings()["caller_env"]
    trusted = call_once(
        socket, "trust_project", workspace=project.workspace, digest=project.digest, caller_env=variables
    )
    return parse(Project, trusted)


def init_project(workspace: StrPath = ".", *, socket: StrPath | None = None) -> Project:
    """Writes a commented `sbx.toml` and trusts it. It raises `ConflictError` if there is one."""
    own = inherited_settings()
    umask, variables = own["umask"], own["caller_env"]
    made = call_once(socket, "init_project", workspace=_absolute(workspace), umask=umask, caller_env=variables)
    return parse(Project, made)


def revoke_trust(workspace: StrPath = ".", *, socket: StrPath | None = None) -> bool:
    """Forgets what was trusted for a workspace, its restrictions included. Returns whether anything was."""
    return bool(call_once(socket, "revoke_trust", workspace=_absolute(workspace))["revoked"])


def disk_usage(*, socket: StrPath | None = None) -> list[StoredItem]:
    """The caches, named homes, copies, systems, snapshots and images, with the room that each takes."""
    return _items(call_once(socket, "disk_usage")["items"])


def prune(*, socket: StrPath | None = None) -> Pruned:
    """Removes unused caches and nameless leftovers. Unapplied changes stay, and so does whatever has a name."""
    pruned = call_once(socket, "prune")
    return Pruned(removed=_items(pruned["removed"]), in_use=_items(pruned["in_use"]))


def remove_home(name: str, *, socket: StrPath | None = None) -> None:
    """Deletes a named home with all that is in it. It raises `BusyError` while a sandbox has it."""
    call_once(socket, "remove_home", name=name)


def call_once(socket: StrPath | None, method: str, /, **params: Any) -> Json:
    with contextlib.closing(connect(socket)) as connection:
        return connection.submit(method, params).result()


def call_watching(connection: Connection, method: str, params: Json, watch: Callable[[str, Json], None]) -> Json:
    """Calls `watch` in this thread, with the method and the parameters of each notification before the answer."""
    events: queue.SimpleQueue[Json | None] = queue.SimpleQueue()
    connection.listen(events.put)
    answer = connection.submit(method, params)
    answer.add_done_callback(lambda _: events.put(None))
    while event := events.get():
        watch(event["method"], event["params"])
    return answer.result()


def _absolute(workspace: StrPath) -> str:
    return os.path.abspath(os.path.expanduser(workspace))


def _items(wire: list[Json]) -> list[StoredItem]:
    return [parse(StoredItem, item) for item in wire]
