"""pydantic-ai's `WorkspaceBackendSuite`, with every optional rule on, and a whole agent run."""

import pytest
from pydantic_ai import Agent, RunContext
from pydantic_ai.models.test import TestModel as ToolCallingModel
from pydantic_ai.workspaces import Workspace, WorkspaceOutputLimitError, WorkspaceRef
from pydantic_ai.workspaces.conformance import WorkspaceBackendSuite

from sandboxd.pydantic_ai import SandboxBackend, SandboxWorkspace

pytestmark = pytest.mark.anyio


class TestPublishedSuite(WorkspaceBackendSuite):
    @pytest.fixture
    async def backend(self):
        backend = SandboxBackend()
        yield backend
        await backend.destroy()

    @pytest.fixture
    def fresh_backend(self):
        return SandboxBackend

    @pytest.fixture
    def attach_backend(self):
        return lambda ref: SandboxBackend(ref=ref)

    @pytest.fixture
    def destroy_environment(self):
        # From outside, so that the backend learns of it from the daemon.
        return lambda backend: SandboxBackend(ref=backend.ref).destroy()


async def test_a_later_run_goes_on_in_the_same_sandbox():
    agent = Agent(ToolCallingModel(), capabilities=[SandboxWorkspace()])

    @agent.tool
    async def count(ctx: RunContext) -> int:
        return int((await ctx.workspace.run("echo >> runs; wc -l < runs", shell=True)).stdout)

    first = await agent.run("count")
    second = await agent.run("count", workspace=first.workspace.ref)
    fresh = await agent.run("count")
    assert [run.output for run in (first, second, fresh)] == ['{"count":1}', '{"count":2}', '{"count":1}']


async def test_a_ref_cannot_lead_to_a_sandbox_with_other_grants(tmp_path, sandbox):
    wide = SandboxBackend(write=[tmp_path])
    await wide.working_dir()
    assert SandboxWorkspace(write=[tmp_path]).get_workspace(None, ref=wide.ref).ref == wide.ref
    for ref in wide.ref, WorkspaceRef(provider="sandboxd", id=sandbox.id):
        assert SandboxWorkspace().get_workspace(None, ref=ref) is None


async def test_too_much_output_is_no_success():
    with pytest.raises(WorkspaceOutputLimitError):
        await SandboxBackend().run(["head", "-c", "11M", "/dev/zero"])


async def test_a_move_can_cross_filesystems(tmp_path):
    workspace = Workspace(SandboxBackend(tmp_path))
    await workspace.write_text("/var/tmp/tree/file", "moved")
    await workspace.move("/var/tmp/tree", "new/tree")
    assert (tmp_path / "new/tree/file").read_text() == "moved"
    assert not await workspace.exists("/var/tmp/tree")
