"""Snapshots, restores and forks."""

import asyncio

import pytest

import sandboxd
from sandboxd import AsyncSandbox, NotFoundError, Sandbox, SandboxGoneError, SandboxWarning


def test_a_sandbox_goes_back_and_others_start_from_its_snapshot(socket, tmp_path):
    with Sandbox(tmp_path, socket=socket, copy_on_write=True) as box:
        box.write_text("a", "1")
        taken = box.snapshot()
        assert (taken.sandbox_id, taken.left_out, "workspace" in taken.covers) == (box.id, ["processes"], True)
        box.write_text("a", "2")
        box.start(["sleep", "1000"])
        assert (box.restore(taken), box.read_text("a")) == (1, "1")
        box.discard()
    assert taken in sandboxd.list_snapshots(socket=socket)
    # Its workspace is the snapshot's, and not the current directory.
    with Sandbox(from_snapshot=taken, socket=socket) as box:
        assert (box.workspace, box.read_text("a")) == (str(tmp_path), "1")
    sandboxd.remove_snapshot(taken, socket=socket)
    with pytest.raises(NotFoundError, match="no snapshot"):
        Sandbox(from_snapshot=taken.snapshot_id, socket=socket)


def test_a_fork_has_its_own_files_and_life(socket):
    with Sandbox(None, socket=socket) as box:
        box.write_text("a", "1")
        fork = box.fork()
        fork.run("printf 2 >>a")
        assert box.read_text("a") == "1"
    with fork:
        assert fork.read_text("a") == "12"
    with pytest.raises(SandboxGoneError):
        Sandbox.connect(fork.id, socket=socket)


def test_forks_are_made_at_once_and_say_what_they_share(socket, tmp_path):
    async def main():
        async with AsyncSandbox(tmp_path, socket=socket) as box:
            await box.write_text("/tmp/a", "1")
            for fork in await asyncio.gather(*(box.fork() for _ in range(4))):
                async with fork:
                    assert (await fork.run("cat /tmp/a; echo more >/tmp/a")).stdout == "1"

    with pytest.warns(SandboxWarning, match="the fork shares the workspace"):
        asyncio.run(main())
