"""Finds the values of secrets that the daemon asks for: in this process's variables, or by running a command."""

from __future__ import annotations

import os
import subprocess

from ._connection import Json
from .errors import SandboxError, SecretRequiredError


def find(required: SecretRequiredError) -> Json:
    """Raises `required` again if a variable is unset."""
    values = {}
    for name, source in required.wanted["sources"].items():
        if "from_command" in source:
            values[name] = _run(name, source["from_command"], required.wanted["path"])
        elif source["from_env"] in os.environ:
            values[name] = os.environ[source["from_env"]]
        else:
            raise required
    return values


def _run(name: str, command: list[str], path: str) -> str:
    """It runs in `/`, since tools read settings from the directory that they run in, which a sandbox may write."""
    env = {**os.environ, "PATH": path or os.defpath}
    try:
        return subprocess.check_output(command, cwd="/", env=env, stdin=subprocess.DEVNULL).decode().strip()
    except (OSError, subprocess.CalledProcessError, UnicodeDecodeError) as failure:
        cause = failure.strerror if isinstance(failure, OSError) else "it failed, or printed no text"
    # Raised here, so that it has no context that holds the command's output.
    raise SandboxError(f"get the secret {name} from `{' '.join(command)}`: {cause}; try that command by itself")
