"""Keeps every test away from this machine's own daemons."""

from pathlib import Path

import pytest

from sandboxd import _discover


@pytest.fixture(autouse=True)
def _no_other_daemon(monkeypatch: pytest.MonkeyPatch, tmp_path_factory: pytest.TempPathFactory) -> None:
    nowhere = Path(tmp_path_factory.getbasetemp(), "none.sock")
    monkeypatch.setenv("SBX_SOCKET", str(nowhere))
    monkeypatch.setattr(_discover, "SYSTEM_SOCKET", nowhere)


@pytest.fixture
def socket(sandboxd_daemon) -> Path:
    return sandboxd_daemon.socket
