"""A private daemon, for a test or a cluster node. It stops when its owner does, however that ends."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import shutil
import socket
import subprocess
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ._discover import PATIENCE_SECONDS, find_sbx, in_path
from ._options import StrPath
from .errors import NoDaemonError


class Daemon:
    """Starts `sandboxd` in a temporary directory, and returns when it is listening.

    Give its `socket` to `Sandbox`. `program` defaults to the `sandboxd` in PATH, or beside `sbx`.
    """

    def __init__(self, program: StrPath | None = None) -> None:
        program = program or next(itertools.chain(in_path("sandboxd"), _beside_sbx()))
        directory = tempfile.mkdtemp(prefix="sandboxd-")
        self.socket = Path(directory, "api.sock")
        self._log = Path(directory, "daemon.log")
        try:
            with self._log.open("wb") as log:
                # In a session of its own, so that Ctrl-C interrupts a call and leaves the sandboxes to their owner.
                self._child = subprocess.Popen(
                    _command(program, directory),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    start_new_session=True,
                )
        except OSError as cause:
            _remove(directory)
            raise NoDaemonError(f"start {program}: {cause.strerror}; install sandboxd") from None
        self._stop = weakref.finalize(self, _stop, self._child, program, directory)
        _DAEMONS.add(self)
        assert self._child.stdout
        # It closes its output when it is listening, or by exiting.
        with self._child.stdout as output:
            output.read()
        if not self.socket.exists():
            complaint = self.log.strip()
            self.stop()
            raise NoDaemonError(f"the daemon did not start: {complaint}")

    @property
    def pid(self) -> int:
        return self._child.pid

    @property
    def is_running(self) -> bool:
        return self._child.poll() is None

    @property
    def log(self) -> str:
        """What it has written to standard error. Empty once it is stopped."""
        return self._log.read_text(errors="replace") if self._log.exists() else ""

    def stop(self) -> None:
        """Returns when its sandboxes and its directory are gone."""
        self._stop()

    def __enter__(self) -> Daemon:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def _beside_sbx() -> Iterator[Path]:
    yield find_sbx().resolve().with_name("sandboxd")


def _command(program: StrPath, directory: str) -> list[StrPath]:
    places = ["--socket", f"{directory}/api.sock", "--state-dir", f"{directory}/state"]
    return [program, "--no-config", "--exit-with-stdin", *places]


def _tidy(program: StrPath, directory: str) -> None:
    """The cgroups of a daemon that was killed are removed only by the next one with its state."""
    with contextlib.suppress(OSError):
        subprocess.run(_command(program, directory), stdin=subprocess.PIPE, capture_output=True, check=False)


def _stop(child: subprocess.Popen[bytes], program: StrPath, directory: str) -> None:
    assert child.stdin
    if os.geteuid() != 0 and any(Path(directory).glob("state/users/*/images")):
        _remove_images(directory)
    child.stdin.close()
    if child.wait() < 0:
        _tidy(program, directory)
    _remove(directory)


def _remove_images(directory: str) -> None:
    """Files of an image's other users belong to the caller's subordinate ids, so only the daemon can delete them.

    It uses no `Connection`, since that starts threads, and this may run as the interpreter exits.
    """
    with contextlib.suppress(OSError, ValueError, LookupError), socket.socket(socket.AF_UNIX) as stream:
        stream.settimeout(PATIENCE_SECONDS)
        stream.connect(f"{directory}/api.sock")
        with stream.makefile("rb") as answers:

            def call(method: str, **params: object) -> Any:
                request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
                stream.sendall(json.dumps(request).encode() + b"\n", socket.MSG_NOSIGNAL)
                return json.loads(answers.readline()).get("result", {})

            for sandbox in call("list_sandboxes")["sandboxes"]:
                call("destroy_sandbox", sandbox_id=sandbox["sandbox_id"], discard=True)
            for image in call("list_images")["images"]:
                call("remove_image", name=image["name"] or image["image_id"])


def _remove(directory: str) -> None:
    # An overlay leaves directories that not even their owner may list.
    for parent, children, _ in os.walk(directory):
        for child in (Path(parent, name) for name in children):
            if not child.is_symlink():
                with contextlib.suppress(OSError):
                    child.chmod(0o700)
    shutil.rmtree(directory, ignore_errors=True)


def _after_fork() -> None:
    """A child must neither keep the daemon alive nor remove its directory."""
    for daemon in _DAEMONS:
        daemon._stop.detach()
        assert daemon._child.stdin
        daemon._child.stdin.close()


_DAEMONS: weakref.WeakSet[Daemon] = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork)
