"""The frameworks' own suites, and our tests of each adapter. `cargo xtask conformance` runs them."""

from pathlib import Path

import pytest


def pytest_configure() -> None:
    routes = [line.split()[0] for line in Path("/proc/net/route").read_text().splitlines()[1:]]
    if (sixth := Path("/proc/net/ipv6_route")).exists():
        routes += [line.split()[-1] for line in sixth.read_text().splitlines()]
    if set(routes) - {"lo"}:
        raise pytest.UsageError("these frameworks call out by themselves; run them with `cargo xtask conformance`")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """A suite skips what a backend opts out of, and we opt out of nothing."""
    report = yield
    if report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"no test may skip: {report.longrepr}"
    return report


@pytest.fixture(scope="session", autouse=True)
def _private_daemon(sandboxd_daemon):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SBX_SOCKET", str(sandboxd_daemon.socket))
        yield


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"
