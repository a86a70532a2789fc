"""Finding a daemon, checking whose it is, and having `sbx` start the user's own when there is none."""

from __future__ import annotations

import concurrent.futures
import contextlib
import os
import re
import socket
import stat
import struct
import subprocess
from collections.abc import Iterator
from pathlib import Path

from ._connection import Connection
from .errors import DaemonLostError, NoDaemonError, ProtocolError

PROTOCOL = 1
SYSTEM_SOCKET = Path("/run/sandboxd/api.sock")
LOGIN_RUNTIME_DIRS = Path("/run/user")

# Only a daemon that is stopped or hung takes this long to start or to greet.
PATIENCE_SECONDS = 30.0


def connect(named: str | os.PathLike[str] | None) -> Connection:
    """Connects to `named` or `SBX_SOCKET`, else to the system daemon, else to the user's own."""
    if named := named or os.environ.get("SBX_SOCKET"):
        try:
            return _greet(_dial(Path(named)), Path(named))
        except OSError as cause:
            advice = "start `sandboxd --socket` there, or name no socket to get a daemon on demand"
            if isinstance(cause, PermissionError):
                advice = "ask to be added to the socket's group"
            raise NoDaemonError(f"no daemon answers at {named}: {cause.strerror or cause}; {advice}") from None
    if connection := _running():
        return connection
    started = _run(find_sbx(), "call", "hello")
    if connection := _running():
        return connection
    raise NoDaemonError(f"`sbx` started no daemon: {started.stderr.strip()}; `sbx doctor` checks this machine")


def find_sbx() -> Path:
    """The first `sbx` in PATH that is ours. Docker ships a program of the same name."""
    others = []
    for program in in_path("sbx"):
        with contextlib.suppress(OSError):
            if re.fullmatch(r"sbx \S+ \(sandboxd\)\n", _run(program, "--version").stdout):
                return program
        others.append(program)
    found = f"{others[0]} is another program of that name, such as Docker's" if others else "it is not in PATH"
    raise NoDaemonError(f"sandboxd's `sbx` is needed, but {found}; install sandboxd, or set SBX_SOCKET to a daemon")


def in_path(name: str) -> Iterator[Path]:
    """A relative entry is never used: it could lead into a workspace."""
    for directory in map(Path, os.get_exec_path()):
        if directory.is_absolute() and os.path.isfile(directory / name) and os.access(directory / name, os.X_OK):
            yield directory / name


def _run(program: Path, *args: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            [program, *args],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=PATIENCE_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise NoDaemonError(f"`{program} {' '.join(args)}` did not finish; run it by hand to see why") from None


def _running() -> Connection | None:
    for path in _places():
        # A daemon that is leaving for want of work counts as none.
        with contextlib.suppress(OSError, DaemonLostError):
            return _greet(_dial(path), path)
    return None


def _places() -> list[Path]:
    """As in the `places` module of the protocol crate."""
    uid = os.geteuid()
    named, home, in_tmp = _own_directory("XDG_RUNTIME_DIR"), _own_directory("HOME"), Path(f"/tmp/sandboxd-{uid}")
    login = named or _if_own(LOGIN_RUNTIME_DIRS / str(uid))
    runtimes = [login / "sandboxd" if login else in_tmp]
    if login and not named and _is_ours_alone(in_tmp):
        runtimes.append(in_tmp)
    if (chosen := Path(os.environ.get("XDG_STATE_HOME", ""))).is_absolute():
        state = chosen / "sandboxd"
    else:
        state = home / ".local/state/sandboxd" if home else runtimes[-1] / "state"
    return [SYSTEM_SOCKET, *(runtime / "api.sock" for runtime in runtimes), state / "socket"]


def _own_directory(variable: str) -> Path | None:
    """After `su` or `sudo -E`, a variable can still name another user's directory."""
    return _if_own(Path(os.environ.get(variable, "")))


def _if_own(directory: Path) -> Path | None:
    with contextlib.suppress(OSError):
        if directory.is_absolute() and directory.is_dir() and directory.stat().st_uid == os.geteuid():
            return directory
    return None


def _is_ours_alone(directory: Path) -> bool:
    with contextlib.suppress(OSError):
        found = directory.lstat()
        return stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid() and not found.st_mode & 0o022
    return False


def _dial(path: Path) -> socket.socket:
    with contextlib.ExitStack() as on_failure:
        stream = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        # Python's own timeout would fail at once when the daemon's backlog is full; the kernel's waits for room.
        stream.settimeout(None)
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", int(PATIENCE_SECONDS), 0))
        stream.connect(os.fspath(path))
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", 0, 0))
        # Whoever listens gets the caller's environment and commands.
        credentials = stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
        _, owner, _ = struct.unpack("iII", credentials)
        if owner not in (0, os.geteuid()):
            raise NoDaemonError(
                f"the daemon at {path} belongs to uid {owner}, who is neither you nor root; name another in SBX_SOCKET"
            )
        on_failure.pop_all()
        return stream


def _greet(stream: socket.socket, path: Path) -> Connection:
    connection = Connection(stream, os.fspath(path))
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(connection.close)
        try:
            greeting = connection.submit("hello", {}).result(PATIENCE_SECONDS)
        except concurrent.futures.TimeoutError:
            raise NoDaemonError(f"the daemon at {path} does not answer; restart it") from None
        if greeting.get("name") != "sandboxd":
            raise ProtocolError(f"what listens at {path} is not sandboxd; check the path")
        if greeting.get("protocol") != PROTOCOL:
            raise ProtocolError(
                f"sandboxd {greeting.get('version')} at {path} speaks protocol {greeting.get('protocol')}, and this "
                f"package speaks {PROTOCOL}; upgrade the Python package to the daemon's version"
            )
        on_failure.pop_all()
        return connection
