"""Building images."""

import pytest

import sandboxd
from sandboxd import BuildError, Daemon, InvalidError, Sandbox


@pytest.fixture
def socket(layout):
    """That of a daemon with the image `small`."""
    with Daemon() as daemon:
        sandboxd.import_image(layout, "small", socket=daemon.socket)
        yield daemon.socket


def test_a_build_reports_its_steps_and_gives_an_image(socket, tmp_path):
    (tmp_path / "other").write_text('FROM small AS a\nUSER root\nARG A\nRUN echo $A $KEY | tee /a\nCMD ["a"]\nFROM x')
    steps, output = [], []
    secrets = {"KEY": {"hosts": ["api.test"], "from_command": ["echo", "dummy-value-of-the-key"]}}
    given = {"dockerfile": "other", "build_args": {"A": "given"}, "target": "a", "secrets": secrets, "socket": socket}
    for no_cache in (False, False, True):
        image = sandboxd.build_image(
            tmp_path, "built", no_cache=no_cache, on_step=steps.append, on_output=output.append, **given
        )
    assert [(step.place, step.cached) for step in steps] == [("other:4", False), ("other:4", True), ("other:4", False)]
    with Sandbox(None, image="built", socket=socket) as box:
        written = box.read_text("/a")
    assert ("".join(output), image.config["cmd"]) == (written * 2, ["a"])
    assert written == "given sbx-secret-KEY-placeholder\n"


@pytest.mark.parametrize("on_output", [None, print])
def test_a_failed_command_raises_with_its_line_and_the_hint(socket, tmp_path, on_output):
    (tmp_path / "Dockerfile").write_text("FROM small\nRUN wget http://files.test/")
    with pytest.raises(BuildError, match=r"Dockerfile:2: the command exited with 1; denied .*--allow"):
        sandboxd.build_image(tmp_path, "built", on_output=on_output, allow=["other.test"], socket=socket)


def test_an_option_that_a_build_would_ignore_is_refused(socket, tmp_path):
    with pytest.raises(TypeError, match="`keep`"):
        sandboxd.build_image(tmp_path, "built", keep=True, socket=socket)
    with pytest.raises(InvalidError, match="use ENV or ARG"):
        sandboxd.build_image(tmp_path, "built", env={"A": "b"}, socket=socket)
