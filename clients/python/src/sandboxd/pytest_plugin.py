"""Fixtures for pytest, which finds them once this package is installed."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from . import Daemon, Sandbox


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "sandbox(**options): the arguments of the `sandbox` fixture's Sandbox")


@pytest.fixture(scope="session")
def sandboxd_daemon() -> Iterator[Daemon]:
    """A private daemon, which ends with the test run."""
    with Daemon() as daemon:
        yield daemon


@pytest.fixture
def sandbox(request: pytest.FixtureRequest, sandboxd_daemon: Daemon, tmp_path: Path) -> Iterator[Sandbox]:
    """A fresh sandbox whose workspace is `tmp_path`. `@pytest.mark.sandbox(...)` gives it options."""
    options: dict[str, Any] = {"workspace": tmp_path, "socket": sandboxd_daemon.socket}
    # The marker nearest to the test wins.
    for marker in reversed(list(request.node.iter_markers("sandbox"))):
        if marker.args:
            raise TypeError("`pytest.mark.sandbox` takes keyword arguments only")
        options |= marker.kwargs
    with Sandbox(**options) as box:
        yield box
