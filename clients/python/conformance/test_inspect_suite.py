"""Inspect's `self_check`."""

import pytest
from inspect_ai.util import SandboxUserUnsupportedError
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from sandboxd.inspect_ai import SandboxdEnvironment

pytestmark = pytest.mark.anyio

NEED_ROOT = {"test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user"}


@pytest.fixture
async def sandbox_env(request):
    if request.node.originalname in NEED_ROOT:
        reason = "it adds a user as root, and a sandbox has one user, who is not root"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=SandboxUserUnsupportedError))
    environments = await SandboxdEnvironment.sample_init("self_check", None, {})
    yield environments["default"]
    await SandboxdEnvironment.sample_cleanup("self_check", None, environments, False)
