"""langchain-tests' `SandboxIntegrationTests`, and what the model is told."""

import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests

from sandboxd import Sandbox
from sandboxd.deepagents import SandboxBackend

pytestmark = pytest.mark.anyio

DISAGREEMENTS = {}


@pytest.fixture(autouse=True)
def _expected_failures(request):
    if reason := DISAGREEMENTS.get(request.node.originalname):
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError))


class TestPublishedSuite(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    def sandbox(self):
        with Sandbox(None) as box:
            yield SandboxBackend(box)


def test_the_model_is_told_of_timeouts_and_denials(sandbox):
    backend = SandboxBackend(sandbox, timeout=0.1)
    assert "ran out of time" in backend.execute("sleep 600").output
    assert "file denied: /usr/dummy" in backend.execute("touch /usr/dummy", timeout=0).output


@pytest.mark.sandbox(overrides={"approval": {"deny": ["touch"]}})
def test_a_refused_command_does_not_end_the_run(sandbox):
    assert SandboxBackend(sandbox).execute("touch file").exit_code == 126
    assert not sandbox.exists("file")
