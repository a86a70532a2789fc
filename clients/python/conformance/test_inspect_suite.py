"""Inspect's `self_check`."""

import pytest
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from sandboxd.inspect_ai import SandboxdConfig, SandboxdEnvironment

pytestmark = pytest.mark.anyio

# Three checks add a user, which takes root. Three others expect a mode to stop the default user, who cannot be root.
CONFIG = SandboxdConfig(root=True, user="nobody")


@pytest.fixture
async def sandbox_env():
    environments = await SandboxdEnvironment.sample_init("self_check", CONFIG, {})
    yield environments["default"]
    await SandboxdEnvironment.sample_cleanup("self_check", CONFIG, environments, False)
