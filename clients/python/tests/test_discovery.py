"""Finding a daemon, and refusing what is not ours."""

import contextlib
import json
import os
import select
import signal
import socket as sockets
import struct
import tempfile
import threading
from pathlib import Path

import pytest

from sandboxd import LimitError, NoDaemonError, ProtocolError, Sandbox, _discover


@pytest.fixture
def home(monkeypatch):
    """A user with no daemon yet. The path is short, as a socket's must be."""
    with tempfile.TemporaryDirectory() as directory:
        for variable in "SBX_SOCKET", "XDG_STATE_HOME":
            monkeypatch.delenv(variable, raising=False)
        for variable in "HOME", "XDG_RUNTIME_DIR":
            monkeypatch.setenv(variable, directory)
        yield Path(directory)


@pytest.fixture
def other_sbx(tmp_path):
    (tmp_path / "sbx").write_text('#!/bin/sh\necho "$@" >> "${0%/*}/calls"\necho sbx version 0.30.0\n')
    (tmp_path / "sbx").chmod(0o755)
    return tmp_path


def test_a_named_socket_has_no_fallback(home, socket, monkeypatch):
    monkeypatch.setenv("SBX_SOCKET", str(socket))
    with pytest.raises(NoDaemonError, match=r"absent\.sock.*sandboxd --socket"):
        Sandbox(None, socket=home / "absent.sock")
    with Sandbox(None) as box:
        assert box.run("true").ok


def test_the_daemon_of_a_login_is_found_without_the_variable(home, socket, monkeypatch):
    login = home / str(os.geteuid())
    (login / "sandboxd").mkdir(parents=True)
    (login / "sandboxd/api.sock").symlink_to(socket)
    monkeypatch.delenv("XDG_RUNTIME_DIR")
    monkeypatch.setenv("PATH", str(home))
    monkeypatch.setattr(_discover, "SYSTEM_SOCKET", home / "absent.sock")
    monkeypatch.setattr(_discover, "LOGIN_RUNTIME_DIRS", home)
    with contextlib.closing(_discover.connect(None)) as connection:
        assert connection.submit("hello", {}).result()["name"] == "sandboxd"
    if os.geteuid() == 0:
        os.chown(login, 54321, 54321)
        assert login / "sandboxd/api.sock" not in _discover._places()


def test_without_sbx_it_says_what_to_install(home, monkeypatch):
    monkeypatch.setenv("PATH", str(home))
    with pytest.raises(NoDaemonError, match="not in PATH; install sandboxd"):
        Sandbox(None)


def test_another_sbx_is_only_asked_for_its_version(home, other_sbx, monkeypatch):
    monkeypatch.setenv("PATH", str(other_sbx))
    with pytest.raises(NoDaemonError, match="Docker"):
        Sandbox(None)
    assert (other_sbx / "calls").read_text() == "--version\n"


def test_our_sbx_is_found_behind_another_and_a_relative_entry_is_not_run(other_sbx, monkeypatch):
    ours, path = _discover.find_sbx(), os.environ["PATH"]
    monkeypatch.chdir(other_sbx)
    monkeypatch.setenv("PATH", f".::{path}")
    assert _discover.find_sbx() == ours
    assert not (other_sbx / "calls").exists()
    monkeypatch.setenv("PATH", f"{other_sbx}:{path}")
    assert _discover.find_sbx() == ours


def test_a_daemon_is_started_on_demand(home):
    if Path("/run/sandboxd/api.sock").exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("`sbx` would use this machine's system daemon")
    try:
        with Sandbox(None) as box, Sandbox.connect(box.id) as same:
            assert same.run("echo hello").stdout == "hello\n"
    finally:
        with sockets.socket(sockets.AF_UNIX) as stream:
            stream.connect(str(home / "sandboxd/api.sock"))
            pid, _, _ = struct.unpack("iII", stream.getsockopt(sockets.SOL_SOCKET, sockets.SO_PEERCRED, 12))
        with open(os.pidfd_open(pid), "rb") as daemon:
            signal.pidfd_send_signal(daemon.fileno(), signal.SIGTERM)
            select.select([daemon], [], [])


@pytest.mark.parametrize(
    ("answer", "failure", "advice"),
    [
        ({"id": 1, "result": {"name": "sandboxd", "version": "9.0.0", "protocol": 2}}, ProtocolError, "upgrade"),
        ({"id": 1, "result": {"name": "other"}}, ProtocolError, "not sandboxd"),
        ("HTTP/1.1 400", ProtocolError, "check the path"),
        ({"id": None, "error": {"message": "close some", "data": {"kind": "limit_exceeded"}}}, LimitError, "close"),
        (None, NoDaemonError, "does not answer"),
    ],
)
def test_a_server_that_is_not_our_daemon(home, monkeypatch, answer, failure, advice):
    def serve():
        with listener.accept()[0] as stream, contextlib.suppress(ConnectionError):
            stream.recv(4096)
            if answer:
                stream.sendall(json.dumps(answer).encode() + b"\n")
            stream.recv(4096)

    if not answer:
        monkeypatch.setattr(_discover, "PATIENCE_SECONDS", 0.1)
    with sockets.create_server(str(home / "s"), family=sockets.AF_UNIX) as listener:
        server = threading.Thread(target=serve)
        server.start()
        with pytest.raises(failure, match=advice):
            Sandbox(None, socket=home / "s")
        server.join()


@pytest.mark.skipif(os.geteuid() != 0 and not os.environ.get("CI"), reason="only root can listen as another user")
def test_another_users_socket_is_told_nothing(home):
    with sockets.socket(sockets.AF_UNIX) as listener:
        listener.bind(str(home / "s"))
        os.seteuid(54321)
        try:
            listener.listen()
        finally:
            os.seteuid(0)
        with pytest.raises(NoDaemonError, match="uid 54321"):
            Sandbox(None, socket=home / "s")
        with listener.accept()[0] as stream:
            assert stream.recv(1) == b""
