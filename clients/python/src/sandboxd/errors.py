"""What can go wrong. A non-zero exit and a command's timeout are results, so they are not here."""

from __future__ import annotations

import errno
from collections.abc import Mapping
from typing import Any


class SandboxError(Exception):
    """The base of this package's exceptions. Failed system calls raise `OSError` instead."""


class NoDaemonError(SandboxError):
    """No daemon could be found, started or trusted."""


class DaemonLostError(SandboxError):
    """The daemon went away, and its sandboxes with it."""


class ProtocolError(SandboxError):
    """The other side speaks a protocol that this package does not."""


class SandboxGoneError(SandboxError):
    """The sandbox was closed or destroyed, or never existed."""


class InvalidError(SandboxError, ValueError):
    """The daemon found an argument malformed or out of range."""


class NotFoundError(SandboxError):
    """There is no such method, process, terminal or profile."""


class LimitError(SandboxError):
    """A named limit was reached."""


class UnsupportedError(SandboxError):
    """This kernel, machine or daemon cannot do it."""


class DeniedError(SandboxError):
    """A rule or a person forbade it."""


class ConflictError(SandboxError):
    """The request clashes with what exists."""


class BusyError(SandboxError):
    """Something else is using the object; try again."""


class BuildError(SandboxError):
    """A command of a Dockerfile has failed. The message names its line."""


class ApprovalRequiredError(SandboxError):
    """The call needs consent, and the sandbox has no `on_approval` to ask."""

    approval_id: str = ""


class SecretRequiredError(SandboxError):
    """A stored sandbox needs the value of a secret again, and this process does not have it."""

    wanted: Mapping[str, Any] = {}
    """Where the values come from, as the daemon put it."""


class ExpectError(SandboxError, AssertionError):
    """A terminal did not show what was expected. The message holds its transcript and its screen."""

    reason: str = ""
    """`timeout`, `eof`, or `fail` for a case with that tag."""
    transcript: str = ""
    screen: str = ""


class SandboxWarning(UserWarning):
    """Something that a person should know, such as a layer that this machine lacks."""


_KINDS: dict[str, type[SandboxError]] = {
    "invalid_params": InvalidError,
    "not_found": NotFoundError,
    "limit_exceeded": LimitError,
    "unsupported": UnsupportedError,
    "denied": DeniedError,
    "conflict": ConflictError,
    "busy": BusyError,
    "step_failed": BuildError,
}


def _from_wire(error: Mapping[str, Any]) -> Exception:
    message, data = str(error.get("message")), error.get("data") or {}
    kind = data.get("kind", "")
    if kind == "io":
        # The constructor picks the subclass, such as FileNotFoundError.
        return OSError(getattr(errno, data.get("errno") or "EIO", errno.EIO), message)
    if kind == "approval_required":
        required = ApprovalRequiredError(f"{message}; in Python, give the sandbox an `on_approval` callback")
        required.approval_id = data["approval_id"]
        return required
    if kind == "secret_required":
        missing = SecretRequiredError(message)
        missing.wanted = data["secrets"]
        return missing
    return _KINDS.get(kind, SandboxError)(message)
