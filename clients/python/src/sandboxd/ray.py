"""Sandboxes on a Ray cluster: an actor for each sandbox, and a daemon for each node. Needs `sandboxd[ray]`.

Ray does the scheduling. An actor only relays a connection, so its sandbox has all that a local one has.
"""

from __future__ import annotations

import asyncio
import contextlib
import re
import threading
import weakref
from collections.abc import Mapping
from concurrent.futures import Future, InvalidStateError
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import ActorUnschedulableError, GetTimeoutError, RayActorError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from . import AsyncSandbox, Credentials, Daemon, Options, Sandbox
from ._connection import CLOSED, Json
from ._discover import connect
from ._images import registry_of
from ._options import StrPath, inherited_settings
from ._session import warn
from .errors import DaemonLostError, InvalidError, LimitError, SandboxError, SandboxGoneError

if TYPE_CHECKING:
    from typing_extensions import Unpack

# A dying node loses its daemon and its actors in either order.
_LOSSES = (RayActorError, ActorUnschedulableError, DaemonLostError)


class NodeLostError(DaemonLostError):
    """A sandbox's node, its actor or its node's daemon died. Sandboxes on other nodes go on."""


class Cluster:
    """Makes sandboxes on the nodes of the cluster that `ray.init` joined. They end with it and with this process.

    Every node needs this package and `sandboxd`. `patience` is how many seconds a sandbox waits for room. `credentials`
    has logins by registry, such as `docker.io` or `registry.example:5000`. A node gets one only to pull an `image`.
    """

    def __init__(self, *, patience: float | None = 600, credentials: Mapping[str, Credentials] | None = None) -> None:
        self._patience = patience
        self._credentials = {registry.lower(): dict(login) for registry, login in (credentials or {}).items()}
        # For each node and image, so that of sandboxes that start together only the first pulls.
        self._pulling: dict[tuple[str, str], threading.Lock] = {}
        self._lock = threading.Lock()
        self._daemons: dict[str, Any] = {}
        self._links: weakref.WeakSet[_Link] = weakref.WeakSet()

    def sandbox(self, workspace: StrPath | None = None, **options: Unpack[Options]) -> Sandbox:
        """`cpus` and `memory` are reserved in Ray and enforced in the sandbox. Paths are the node's.

        A node pulls an `image` once, for the first of its sandboxes that needs it.
        """
        return Sandbox._over(self.async_sandbox(workspace, **options))

    def async_sandbox(self, workspace: StrPath | None = None, **options: Unpack[Options]) -> AsyncSandbox:
        """As `sandbox`. It is placed when it is opened."""
        if options.get("keep") or options.get("socket"):
            raise TypeError(
                "a cluster's sandbox ends with its actor and uses its node's daemon; drop `keep` and `socket`"
            )
        needs = {"num_cpus": options.get("cpus") or 0, "memory": _bytes(options.get("memory") or 0)}
        box = AsyncSandbox(workspace, **options)
        box._session.dial = lambda: self._place(
            needs, options.get("image") if options.get("pull") is not False else None
        )
        return box

    def node_of(self, box: Sandbox | AsyncSandbox) -> str:
        """Ray's id of the node that an open sandbox is on."""
        link = (box._twin if isinstance(box, Sandbox) else box)._session.link
        if not isinstance(link, _Link):
            raise ValueError("that is not an open sandbox of a cluster")
        return link.node

    def close(self) -> None:
        """Returns when the sandboxes and daemons of all living nodes are gone."""
        with self._lock:
            links, daemons, self._daemons = list(self._links), list(self._daemons.values()), {}
        for link in links:
            link.close()
        for stopped in [daemon.stop.remote() for daemon in daemons]:
            with contextlib.suppress(RayError):
                ray.get(stopped)

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _place(self, needs: Mapping[str, float], image: str | None) -> _Link:
        actor, node = _RelayActor.options(scheduling_strategy="SPREAD", **needs).remote(), "unknown"
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(ray.kill, actor)
            try:
                node = ray.get(actor.node.remote(), timeout=self._patience)
                _unwrap(ray.get(actor.connect.remote(self._socket(node))))
            except GetTimeoutError:
                advice = "close some sandboxes, ask for less, or give the Cluster more `patience`"
                raise LimitError(f"no node had room for {dict(needs)} in {self._patience} s; {advice}") from None
            except _LOSSES as cause:
                raise _lost(node, cause) from cause
            with self._lock:
                self._links.add(link := _Link(actor, node))
            if image:
                self._pull_with_login(link, image)
            on_failure.pop_all()
        return link

    def _pull_with_login(self, link: _Link, image: str) -> None:
        """Where there is no login, the node's daemon pulls by itself as it makes the sandbox."""
        if login := self._credentials.get(registry_of(image)):
            with self._pulling.setdefault((link.node, image), threading.Lock()):
                if not link.submit("list_images", {"name": image}).result()["images"]:
                    warn(link.submit("pull_image", {"name": image, "credentials": login}).result())

    def _socket(self, node: str) -> str:
        with self._lock:
            if node not in self._daemons:
                there = NodeAffinitySchedulingStrategy(node, soft=False)
                self._daemons[node] = _DaemonActor.options(scheduling_strategy=there).remote()
            daemon = self._daemons[node]
        return str(_unwrap(ray.get(daemon.socket.remote())))


class _Link:
    """A connection by way of an actor. Ray ends the actor when this is collected."""

    def __init__(self, actor: Any, node: str) -> None:
        self._actor, self.node = actor, node
        self._is_closed = False

    def submit(self, method: str, params: Mapping[str, Any]) -> Future[Json]:
        if self._is_closed:
            raise SandboxGoneError(CLOSED)
        # This process's variables stay here. The actor adds its own.
        task = self._actor.request.remote(method, {key: params[key] for key in params.keys() - {"caller_env"}})
        answer: Future[Json] = Future()

        def settle(done: Future[Any]) -> None:
            with contextlib.suppress(InvalidStateError):
                try:
                    answer.set_result(_unwrap(done.result()))
                except _LOSSES as cause:
                    answer.set_exception(SandboxGoneError(CLOSED) if self._is_closed else _lost(self.node, cause))
                except Exception as failure:
                    answer.set_exception(failure)

        def pass_on_cancellation(answer: Future[Json]) -> None:
            if answer.cancelled():
                ray.cancel(task)

        answer.add_done_callback(pass_on_cancellation)
        task.future().add_done_callback(settle)
        return answer

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            ray.kill(self._actor)


class _Relay:
    """The actor of one sandbox. It returns failures, since Ray would change the type of one that is raised."""

    async def node(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    async def connect(self, socket: str) -> Exception | None:
        try:
            self._connection = connect(socket)
        except SandboxError as failure:
            return failure
        return None

    async def request(self, method: str, params: Json) -> Json | Exception:
        try:
            own = inherited_settings() if method == "create_sandbox" else {}
            if method == "pull_image":
                own = {"caller_env": inherited_settings()["caller_env"]}
            return await asyncio.wrap_future(self._connection.submit(method, params | own))
        except Exception as failure:
            return failure


class _Keeper:
    """The actor that owns a node's daemon, and starts another if that one has died."""

    _daemon: Daemon | None = None

    def socket(self) -> str | Exception:
        try:
            if not (self._daemon and self._daemon.is_running):
                self._daemon = Daemon()
        except SandboxError as failure:
            return failure
        return str(self._daemon.socket)

    def stop(self) -> None:
        if self._daemon:
            self._daemon.stop()


_RelayActor: Any = ray.remote(_Relay)
_DaemonActor: Any = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=3)(_Keeper)


def _unwrap(outcome: Any) -> Any:
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _lost(node: str, cause: Exception) -> NodeLostError:
    lost = NodeLostError(f"the Ray node {node}, or this sandbox's actor or daemon on it, was lost; make a new sandbox")
    lost.__cause__ = cause
    return lost


def _bytes(size: int | str) -> int:
    """Every unit is a power of 1024, as in the daemon. A share such as `50%` means nothing before a node is chosen."""
    found = re.fullmatch(r"(\d+(?:\.\d*)?) *(?:([KMGT])I?)?B?", str(size).strip().upper())
    if not found:
        raise InvalidError(f"`{size}` is not an amount that Ray can reserve; write it like 512M or 1.5G")
    return int(float(found[1]) * 1024 ** " KMGT".index(found[2] or " "))
