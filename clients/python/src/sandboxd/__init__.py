"""Run commands in Linux sandboxes, through the sandboxd daemon.

>>> with Sandbox() as box:
...     print(box.run("make test").stdout)
"""

from ._blocking import Process, Sandbox, Terminal
from ._build import build_image
from ._daemon import Daemon
from ._images import Credentials, import_image, list_images, pull_image, remove_image
from ._options import Answer, Mount, Options, Secret
from ._process import AsyncProcess
from ._resources import Resources
from ._results import (
    Approval,
    BuildStep,
    Case,
    Change,
    Commit,
    Denial,
    Executed,
    FileInfo,
    Image,
    Match,
    Progress,
    Project,
    Pruned,
    Reached,
    Result,
    Screen,
    Snapshot,
    Stats,
    StoredItem,
)
from ._sandbox import AsyncSandbox
from ._snapshots import list_snapshots, remove_snapshot
from ._stored import disk_usage, init_project, prune, remove_home, revoke_trust, show_project, trust_project
from ._terminal import AsyncTerminal
from .errors import (
    ApprovalRequiredError,
    BuildError,
    BusyError,
    ConflictError,
    DaemonLostError,
    DeniedError,
    ExpectError,
    InvalidError,
    LimitError,
    NoDaemonError,
    NotFoundError,
    ProtocolError,
    SandboxError,
    SandboxGoneError,
    SandboxWarning,
    SecretRequiredError,
    UnsupportedError,
)

__all__ = [
    "Answer",
    "Approval",
    "ApprovalRequiredError",
    "AsyncProcess",
    "AsyncSandbox",
    "AsyncTerminal",
    "BuildError",
    "BuildStep",
    "BusyError",
    "Case",
    "Change",
    "Commit",
    "ConflictError",
    "Credentials",
    "Daemon",
    "DaemonLostError",
    "Denial",
    "DeniedError",
    "Executed",
    "ExpectError",
    "FileInfo",
    "Image",
    "InvalidError",
    "LimitError",
    "Match",
    "Mount",
    "NoDaemonError",
    "NotFoundError",
    "Options",
    "Process",
    "Progress",
    "Project",
    "ProtocolError",
    "Pruned",
    "Reached",
    "Resources",
    "Result",
    "Sandbox",
    "SandboxError",
    "SandboxGoneError",
    "SandboxWarning",
    "Screen",
    "Secret",
    "SecretRequiredError",
    "Snapshot",
    "Stats",
    "StoredItem",
    "Terminal",
    "UnsupportedError",
    "build_image",
    "disk_usage",
    "import_image",
    "init_project",
    "list_images",
    "list_snapshots",
    "prune",
    "pull_image",
    "remove_home",
    "remove_image",
    "remove_snapshot",
    "revoke_trust",
    "show_project",
    "trust_project",
]
