"""A project's profile, optional grants, and what is stored from one sandbox to the next."""

import os

import pytest

import sandboxd
from sandboxd import BusyError, ConflictError, Daemon, NotFoundError, Sandbox, SandboxError, SandboxWarning


@pytest.fixture(autouse=True)
def _own_home(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
    for name in ("XDG_CONFIG_HOME", "SBX_PROFILE"):
        monkeypatch.delenv(name, raising=False)


def source(workspace, socket, **options):
    with Sandbox(workspace, socket=socket, **options) as box:
        return box.run("printf %s ${FROM-built-in}").stdout


def test_a_projects_profile_needs_trust_and_find_profile(socket, tmp_path, monkeypatch):
    file = tmp_path / "sbx.toml"
    file.write_text("env.set.FROM = 'project'")
    project = sandboxd.show_project(tmp_path, socket=socket)
    assert (project.trusted, project.files) == (False, [str(file)])
    assert project.profile == {"extends": "default", "env": {"set": {"FROM": "project"}}}
    assert sandboxd.trust_project(project, socket=socket).trusted
    assert source(tmp_path, socket, find_profile=True) == "project"
    assert source(tmp_path, socket) == source(tmp_path, socket, find_profile=True, profile="default") == "built-in"
    monkeypatch.setenv("SBX_PROFILE", "default")
    assert source(tmp_path, socket, find_profile=True) == "built-in"
    assert [sandboxd.revoke_trust(tmp_path, socket=socket) for _ in range(2)] == [True, False]


def test_a_changed_file_is_not_trusted_and_gives_a_warning(socket, tmp_path):
    project = sandboxd.init_project(tmp_path, socket=socket)
    assert project.trusted
    with pytest.raises(ConflictError, match="exists already"):
        sandboxd.init_project(tmp_path, socket=socket)
    (tmp_path / "sbx.toml").write_text("env.set.FROM = 'changed'")
    with pytest.raises(ConflictError, match="has changed"):
        sandboxd.trust_project(project, socket=socket)
    with pytest.raises(TypeError, match="show_project"):
        sandboxd.trust_project(tmp_path, socket=socket)
    with pytest.warns(SandboxWarning, match="sbx trust"):
        assert source(tmp_path, socket, find_profile=True) == "built-in"


def test_a_grant_if_present_may_be_missing(socket, tmp_path):
    for name in ("work", "in", "out"):
        (tmp_path / name).mkdir()
    grants = {"read_if_present": ["../in", "../no"], "write_if_present": [tmp_path / "out", "/no/such"]}
    with Sandbox(tmp_path / "work", socket=socket, **grants) as box:
        assert box.run("test -d ../in && ! touch ../in/a && touch ../out/a").ok
    assert os.listdir(tmp_path / "out") == ["a"]


def test_a_device_reaches_the_daemon(socket):
    with pytest.raises((SandboxError, OSError), match="/dev/no-such-device"):
        Sandbox(None, socket=socket, devices=["/dev/no-such-device"])


@pytest.mark.parametrize("option", ["read_if_present", "write_if_present", "devices"])
def test_one_path_is_not_taken_for_a_list(option, socket):
    with pytest.raises(TypeError, match="takes a list"):
        Sandbox(None, socket=socket, **{option: "/dev"})


def test_a_named_home_lasts_until_it_is_removed(socket):
    with Sandbox(None, socket=socket, home="mine") as box:
        assert box.run("echo kept >~/note").ok
        with pytest.raises(BusyError):
            sandboxd.remove_home("mine", socket=socket)
    sandboxd.prune(socket=socket)
    with Sandbox(None, socket=socket, home="mine") as box:
        assert box.run("cat ~/note").stdout == "kept\n"
    sandboxd.remove_home("mine", socket=socket)
    with pytest.raises(NotFoundError):
        sandboxd.remove_home("mine", socket=socket)


def test_a_copy_is_measured_and_never_pruned(tmp_path):
    with Daemon() as daemon, Sandbox(tmp_path, socket=daemon.socket, copy_on_write=True) as box:
        box.write_bytes("large", os.urandom(1 << 20))
        assert sandboxd.prune(socket=daemon.socket) == sandboxd.Pruned(removed=[], in_use=[])
        [copy] = sandboxd.disk_usage(socket=daemon.socket)
        assert (copy.kind, copy.name, copy.in_use) == ("copy", box.id, True)
        assert copy.bytes >= 1 << 20
        box.destroy()
