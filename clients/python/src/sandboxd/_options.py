"""A sandbox's options, and the `create_sandbox` request that they make."""

from __future__ import annotations

import contextlib
import difflib
import enum
import os
import pwd
import re
import warnings
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict

from ._connection import Json
from ._results import Approval, Snapshot
from .errors import SandboxWarning

StrPath = str | os.PathLike[str]

Answer = bool | Literal["allow", "always", "deny", "wait"]
"""True is `allow` and False is `deny`. `wait` leaves the answer to a person at `sbx approve`."""

ApprovalCallback = Callable[[Approval], Answer | Awaitable[Answer]]


class Default(enum.Enum):
    WORKSPACE = "the current directory"


class Secret(TypedDict, total=False):
    """The keys of a profile's `[secrets.NAME]`, or with `value` the secret itself in place of a source."""

    hosts: Sequence[str]
    value: str
    from_env: str
    from_file: StrPath
    from_command: Sequence[str]
    headers: Sequence[str]
    requests: Sequence[str]
    optional: bool


Mount = TypedDict("Mount", {"from": StrPath, "to": StrPath, "access": Literal["read", "write"]}, total=False)
"""The host's path `from`, shown at the absolute path `to`. It is writable unless `access` is `read`."""


class Options(TypedDict, total=False):
    """The keyword arguments of `Sandbox` and of every adapter. Paths are the host's.

    A relative one in a list is from the workspace, or with none from the current directory.
    """

    profile: StrPath
    """A name, or a path to a TOML file."""
    find_profile: bool
    """With no `profile`, choose as `sbx` does: `SBX_PROFILE`, the trusted `sbx.toml`, or your own `default.toml`."""
    image: str
    """The root filesystem, by name or id. Commands change a private copy, and get its variables, user and directory."""
    pull: bool
    """Whether the daemon pulls an `image` that is not stored, with no login. By default it does."""
    from_snapshot: Snapshot | str
    """Start with its files, and with its image and its workspace if it holds those. It gives no other rule."""
    root: bool
    """Commands are root inside. With no `image`, the system is a private copy of the host's."""
    read: Sequence[StrPath]
    write: Sequence[StrPath]
    read_if_present: Sequence[StrPath]
    write_if_present: Sequence[StrPath]
    hide: Sequence[StrPath]
    mounts: Sequence[Mount]
    workspace_at: StrPath
    """Where the workspace is shown. By default that is its path on the host."""
    devices: Sequence[StrPath]
    """Character devices that commands can use, or directories of them, such as `/dev/kvm`."""
    home: str
    """The name of a home directory that lasts, shared by the sandboxes that name it."""
    copy_on_write: bool
    network: Literal["none", "allowlist", "host"]
    allow: Sequence[str]
    """Hosts that can be reached, such as `example.com` or `db.test:5432`."""
    hosts: Mapping[str, str]
    """Names pinned to an address on the host's side."""
    ask: bool
    """Hold a connection to any other public host, until `on_approval` or a person at `sbx approve` answers."""
    secrets: Mapping[str, Secret | str]
    """Keys that commands can use and cannot read, by the names of their variables. A string is the one host."""
    ssh_agent: bool
    """Let commands sign with the keys in your SSH agent."""
    nested: bool
    """Let commands make namespaces and mounts, as bubblewrap and Chromium do."""
    env: Mapping[str, str]
    memory: int | str
    cpus: float
    pids: int
    disk: int | str
    """Room for all that the sandbox stores in the daemon's state directory."""
    user: int
    approval: Literal["off", "auto", "ask"]
    on_approval: ApprovalCallback
    overrides: Mapping[str, Mapping[str, Any]]
    """Any other keys of a profile, by section."""
    name: str
    keep: bool
    """Let the sandbox outlive this object and this process, until it is destroyed."""
    idle_timeout: float
    socket: StrPath


_PATH_LISTS = ("read", "write", "read_if_present", "write_if_present", "hide", "devices")

_PROFILE_KEYS = {
    **{option: ("filesystem", option) for option in _PATH_LISTS},
    "mounts": ("filesystem", "mounts"),
    "workspace_at": ("filesystem", "workspace_at"),
    "home": ("filesystem", "named_home"),
    "copy_on_write": ("filesystem", "copy_on_write"),
    "network": ("network", "mode"),
    "allow": ("network", "allow"),
    "hosts": ("network", "hosts"),
    "ask": ("network", "ask"),
    "ssh_agent": ("network", "ssh_agent"),
    "image": ("system", "image"),
    "root": ("system", "root"),
    "nested": ("system", "nested"),
    "env": ("env", "set"),
    "memory": ("limits", "memory"),
    "cpus": ("limits", "cpus"),
    "pids": ("limits", "pids"),
    "disk": ("limits", "disk"),
    "approval": ("approval", "mode"),
}


def creation(workspace: StrPath | Default | None, options: Options) -> Json:
    check_names(options)
    snapshot = options.get("from_snapshot")
    is_fallback = isinstance(workspace, Default)
    if isinstance(workspace, Default):
        workspace = _current_directory()
    top = None if workspace is None else os.path.abspath(os.path.expanduser(workspace))
    request: Json = {section: dict(keys) for section, keys in options.get("overrides", {}).items()}
    for option, value in options.items():
        if option in _PROFILE_KEYS and value is not None:
            section, key = _PROFILE_KEYS[option]
            keys, value = request.setdefault(section, {}), _plain(option, value, top)
            if isinstance(value, list):
                value = [*keys.get(key, []), *value]
            elif isinstance(value, dict):
                value = {**keys.get(key, {}), **value}
            keys[key] = value
    for name, given in (options.get("secrets") or {}).items():
        secret: Json = {"hosts": [given]} if isinstance(given, str) else dict(given)
        if "value" in secret:
            request.setdefault("secret_values", {})[name] = secret.pop("value")
        if "from_file" in secret:
            secret["from_file"] = _absolute(secret["from_file"], top)
        request.setdefault("secrets", {})[name] = secret
    # An older daemon refuses the key, so it is sent only if it is wanted.
    if options.get("find_profile"):
        request["find_profile"] = options["find_profile"]
    if snapshot is not None:
        request |= {"from_snapshot": snapshot_word(snapshot), "workspace_is_fallback": is_fallback}
    profile = options.get("profile")
    is_file = isinstance(profile, os.PathLike) or "/" in (profile or "")
    return request | {
        "workspace": top,
        "profile": _absolute(profile) if profile and is_file else profile,
        "pull": options.get("pull"),
        "name": options.get("name"),
        "user": options.get("user"),
        "ephemeral": not options.get("keep"),
        "idle_timeout_secs": options.get("idle_timeout"),
        **inherited_settings(),
    }


def snapshot_word(snapshot: Snapshot | str) -> str:
    return snapshot if isinstance(snapshot, str) else snapshot.snapshot_id


def inherited_settings() -> Json:
    """What a sandbox takes over from this process. The profile says which of the variables."""
    variables = {name: value for name, value in os.environ.items() if _is_unicode(name + value)}
    return {"umask": _umask(), "caller_env": variables}


def check_names(options: Mapping[str, object]) -> None:
    for option in options.keys() - Options.__annotations__:
        near = difflib.get_close_matches(option, Options.__annotations__, n=1)
        advice = f"did you mean `{near[0]}`?" if near else "`sandboxd.Options` lists them"
        raise TypeError(f"a sandbox has no option `{option}`; {advice}")


def _is_unicode(text: str) -> bool:
    """Python holds the bytes of a name that is not UTF-8 as lone surrogates, which JSON cannot carry."""
    return not re.search("[\ud800-\udfff]", text)


def listed(name: str, values: Sequence[StrPath]) -> list[str]:
    """One string would be taken letter by letter, and its `/` would grant everything."""
    if isinstance(values, str | bytes | os.PathLike):
        raise TypeError(f"`{name}` takes a list; write [{values!r}]")
    return [os.fspath(value) for value in values]


def _plain(option: str, value: Any, top: str | None) -> Any:
    if option in _PATH_LISTS:
        return [_absolute(path, top) for path in listed(option, value)]
    if option == "allow":
        return listed(option, value)
    if option == "mounts":
        return [_mount(mount, top) for mount in value]
    if option == "workspace_at":
        return os.fspath(value)
    return dict(value) if isinstance(value, Mapping) else value


def _mount(mount: object, top: str | None) -> Json:
    if not (isinstance(mount, Mapping) and mount.keys() >= {"from", "to"}):
        raise TypeError('`mounts` takes a list such as [{"from": "data", "to": "/data", "access": "read"}]')
    return {**mount, "from": _absolute(mount["from"], top), "to": os.fspath(mount["to"])}


def _absolute(path: StrPath, start: str | None = None) -> str:
    """The daemon expands `~` itself."""
    return os.fspath(path) if Path(path).parts[:1] == ("~",) else str(Path(start or "", path).absolute())


def _current_directory() -> Path | None:
    """Never a home directory or one above it, as with `sbx`."""
    here = Path.cwd()
    homes = [Path(os.path.expanduser("~")).resolve(), Path("/home")]
    # Under sudo, the home directory at hand is not the one in HOME.
    with contextlib.suppress(KeyError):
        homes.append(Path(pwd.getpwuid(here.stat().st_uid).pw_dir).resolve())
    if not any(home.is_relative_to(here) for home in homes) and not os.path.isdir(here / ".ssh"):
        return here
    warnings.warn(
        f"{here} is a home directory or above one, so the workspace is a private empty one; `workspace=` names another",
        SandboxWarning,
        stacklevel=4,
    )
    return None


def _umask() -> int | None:
    """`os.umask` reads it only by changing it, for every thread."""
    found = re.search(rb"^Umask:\s*([0-7]+)$", Path("/proc/self/status").read_bytes(), re.MULTILINE)
    return int(found[1], 8) if found else None
