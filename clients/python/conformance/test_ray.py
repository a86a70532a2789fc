"""A Ray cluster of two local nodes runs 100 sandboxes, some from images, and survives the loss of one node."""

import asyncio
import collections
import os
import tempfile
from pathlib import Path

import pytest

# Ray reads these when it is imported. The second keeps a cluster on loopback.
os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

import ray
from ray.cluster_utils import Cluster as Nodes

from sandboxd import DaemonLostError, InvalidError, LimitError, SandboxGoneError
from sandboxd._daemon import _tidy
from sandboxd.ray import Cluster, NodeLostError

pytestmark = pytest.mark.anyio

# Each is a Python process, which takes seconds to start.
SANDBOXES = 10 if os.environ.get("SBX_QUICK") else 100

# Memory is the scarce resource: a node has room for half of the sandboxes, and no more.
NEEDS = {"cpus": 0.25, "memory": "64M"}
NODE = {"num_cpus": 16, "memory": SANDBOXES // 2 * (64 << 20), "object_store_memory": 100 << 20}


@pytest.fixture(scope="module")
def nodes():
    with tempfile.TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", directory)
        patch.setenv("RAY_TMPDIR", directory)
        nodes = Nodes()
        try:
            # On a loaded machine, a hundred workers take longer to start than Ray expects.
            patient = {"worker_register_timeout_seconds": 600, "prestart_worker_first_driver": False}
            nodes.add_node(**NODE, include_dashboard=False, _system_config=patient)
            nodes.add_node(**NODE)
            ray.init(nodes.address)
            yield nodes
        finally:
            ray.shutdown()
            nodes.shutdown()
            # The lost node's daemon was killed with its owner.
            for left in Path(directory).glob("sandboxd-*"):
                _tidy("sandboxd", str(left))


async def test_a_remote_sandbox_is_like_a_local_one(nodes, monkeypatch):
    monkeypatch.setenv("LC_DRIVER", "stays with the driver")
    with Cluster() as cluster:
        with cluster.sandbox(memory="64M") as box:
            assert (box.enforced["memory"], box.run("echo $LC_DRIVER").stdout) == (64 << 20, "\n")
            with pytest.raises(FileNotFoundError):
                box.read_text("absent")
            assert box.terminal("echo hello").expect("hello")
            assert list(box.start("seq 2").lines()) == ["1", "2"]
        with pytest.raises(SandboxGoneError):
            box.run("true")

        async with cluster.async_sandbox() as box:
            await box.run("mkfifo held")
            running = asyncio.create_task(box.run("exec 3> held; sleep 600"))
            watcher = await box.start("exec < held; echo started; cat")
            await watcher.read()
            running.cancel()
            assert (await watcher.wait()).ok


def test_a_lost_daemon_is_reported_as_its_node_and_replaced(nodes):
    with Cluster() as cluster:
        box = cluster.sandbox()
        ray.get(cluster._daemons[cluster.node_of(box)].stop.remote())
        with pytest.raises(NodeLostError, match=cluster.node_of(box)) as lost:
            box.run("true")
        assert type(lost.value.__cause__) is DaemonLostError
        assert cluster.sandbox().run("true").ok


def test_a_sandbox_that_cannot_be_placed_says_so(nodes):
    with Cluster(patience=0.1) as cluster:
        with pytest.raises(LimitError, match="no node had room"):
            cluster.sandbox(cpus=1000)
        with pytest.raises(InvalidError, match="512M"):
            cluster.sandbox(memory="50%")


async def test_many_sandboxes_one_pull_for_each_node_and_a_lost_node(nodes, registry, private_registry):
    # A test of images by themselves would have to start as many actors again.
    images = [(None, registry.image, private_registry.image)[number % 3] for number in range(SANDBOXES)]
    with Cluster(credentials={private_registry.host: private_registry.login}) as cluster:
        boxes = await asyncio.gather(*(cluster.async_sandbox(image=image, **NEEDS).open() for image in images))
        for served, group in (registry, boxes[1::3]), (private_registry, boxes[2::3]):
            assert {ran.stdout for ran in await run_in_all(group, "whoami")} == {"ann\n"}
            assert served.manifests_served() == len({cluster.node_of(box) for box in group})
        await asyncio.gather(*(box.write_text("own", box.id) for box in boxes))
        by_node = collections.defaultdict(list)
        for box in boxes:
            by_node[cluster.node_of(box)].append(box)
        (doomed,) = nodes.worker_nodes
        lost, spared = by_node[doomed.node_id], by_node[nodes.head_node.node_id]
        for group in lost, spared:
            listed = (await group[0].call("list_sandboxes"))["sandboxes"]
            assert {entry["sandbox_id"] for entry in listed} == {box.id for box in group}
            assert len(group) == SANDBOXES // 2
        assert [ran.stdout for ran in await run_in_all(boxes, "cat own")] == [box.id for box in boxes]

        await lost[0].run("mkfifo started")
        running = asyncio.create_task(lost[0].run("echo > started; sleep 600"))
        await lost[0].run("cat started")
        nodes.remove_node(doomed, allow_graceful=False)

        with pytest.raises(NodeLostError, match=doomed.node_id):
            await running
        assert {type(failure) for failure in await run_in_all(lost, "true")} == {NodeLostError}
        assert [ran.stdout for ran in await run_in_all(spared, "cat own")] == [box.id for box in spared]
        await asyncio.gather(lost[0].close(), spared[0].close())
        async with cluster.async_sandbox(**NEEDS) as replacement:
            assert (await replacement.run("true")).ok


async def run_in_all(boxes, command):
    return await asyncio.gather(*(box.run(command) for box in boxes), return_exceptions=True)
