"""An integration test with the `sandbox` fixture. Run it with `pytest`."""

import pytest

INSTALLER = 'read -p "Install? [y/n] " answer; [ "$answer" = y ] && touch installed && echo done'


def test_the_installer_asks_first(sandbox, tmp_path):
    with sandbox.terminal(INSTALLER) as installer:
        installer.expect(r"Install\?")
        installer.send_line("y")
        installer.expect("done")
    assert (tmp_path / "installed").exists()


@pytest.mark.sandbox(profile="read-only")
def test_the_installer_fails_where_it_cannot_write(sandbox):
    assert not sandbox.run(INSTALLER, stdin="y\n").ok
