"""The daemon's store of snapshots. Each function blocks, on a connection of its own."""

from __future__ import annotations

from ._options import StrPath, snapshot_word
from ._results import Snapshot, parse
from ._stored import call_once


def list_snapshots(*, socket: StrPath | None = None) -> list[Snapshot]:
    """Your snapshots, oldest first."""
    return [parse(Snapshot, snapshot) for snapshot in call_once(socket, "list_snapshots")["snapshots"]]


def remove_snapshot(snapshot: Snapshot | str, *, socket: StrPath | None = None) -> None:
    """Removes a snapshot, or the one with this id or name. What was started from it keeps its files."""
    call_once(socket, "remove_snapshot", snapshot_id=snapshot_word(snapshot))
