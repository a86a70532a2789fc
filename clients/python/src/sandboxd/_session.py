"""A connection that is bound to one sandbox, and the two ways to wait on it.

The client is written once, as coroutines. A blocking session waits without ever suspending them, so `finish` runs
one to its end with no event loop.
"""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import warnings
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from ._connection import Connection, Json
from ._discover import connect
from ._options import ApprovalCallback, StrPath
from ._results import Approval, parse
from .errors import (
    ApprovalRequiredError,
    DaemonLostError,
    NotFoundError,
    SandboxError,
    SandboxGoneError,
    SandboxWarning,
)

T = TypeVar("T")

# The daemon cuts any wait to ten years.
FOREVER_SECONDS = 1e9

# Of input or of a file in one request. In base64 it fits the daemon's limit on a line, with room to spare.
CHUNK_BYTES = 4 << 20


class Session:
    def __init__(self, socket: StrPath | None, on_approval: ApprovalCallback | None) -> None:
        self.socket, self.on_approval = socket, on_approval
        self.is_blocking = False
        self._connection: Connection | None = None
        self._description: Json | None = None

    @property
    def is_bound(self) -> bool:
        return self._description is not None

    @property
    def description(self) -> Json:
        if self._description is None:
            raise _not_open()
        return self._description

    async def open(self, sandbox: Json | str) -> None:
        """Makes a sandbox from a request, or finds one by id or name."""
        self._connection = connect(self.socket) if self.is_blocking else await asyncio.to_thread(connect, self.socket)
        try:
            if not isinstance(sandbox, str):
                sandbox = str(warn(await self.request("create_sandbox", sandbox))["sandbox_id"])
            self._description = await self._use(sandbox)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    async def call(self, method: str, /, **params: Any) -> Json:
        """Calls a method in this sandbox, and asks `on_approval` if the daemon wants consent."""
        try:
            try:
                return await self.request(method, params)
            except ApprovalRequiredError as required:
                if not self.on_approval:
                    raise
                approval_id = required.approval_id
            await self._ask(self.on_approval, approval_id)
            return await self.request(method, params | {"approval_id": approval_id})
        except (SandboxError, OSError) as failure:
            # A call that the sandbox's end cut short can fail in any way.
            if not isinstance(failure, SandboxGoneError) and self.is_bound:
                await self.check_alive()
            raise

    async def check_alive(self) -> None:
        await self._use(self.description["sandbox_id"])

    async def request(self, method: str, params: Json) -> Json:
        answer = self._submit(method, params)
        try:
            return answer.result() if self.is_blocking else await asyncio.wrap_future(answer)
        finally:
            # After an interrupt or a cancellation, this kills the command that the call waited on.
            answer.cancel()

    def send(self, method: str, /, **params: Any) -> None:
        """For cleaning up, where a cancelled task could not wait for the answer."""
        with contextlib.suppress(SandboxError):
            self._submit(method, params)

    async def tidy(self, method: str, /, **params: Any) -> None:
        """For leaving a `with` block. What has gone already needs no ending."""
        with contextlib.suppress(NotFoundError, SandboxGoneError, DaemonLostError):
            answer = self._submit(method, params)
            # It goes ahead even if the task is cancelled.
            warn(answer.result() if self.is_blocking else await asyncio.shield(asyncio.wrap_future(answer)))

    def _submit(self, method: str, params: Json) -> Future[Json]:
        if not self._connection:
            raise _not_open()
        return self._connection.submit(method, params)

    async def _use(self, sandbox: str) -> Json:
        try:
            return await self.request("use_sandbox", {"sandbox_id": sandbox})
        except NotFoundError as missing:
            ended = f"the sandbox {sandbox} was destroyed, or was idle for too long; make another"
            raise SandboxGoneError(ended if self.is_bound else str(missing)) from None

    async def _ask(self, callback: ApprovalCallback, approval_id: str) -> None:
        pending = (await self.request("list_approvals", {}))["approvals"]
        question = next((entry for entry in pending if entry["approval_id"] == approval_id), None)
        if question is None:
            return
        try:
            decision = await self._decide(callback, parse(Approval, question))
        except BaseException:
            self.send("resolve_approval", approval_id=approval_id, decision="deny")
            raise
        if decision != "wait":
            await self.request("resolve_approval", {"approval_id": approval_id, "decision": decision})

    async def _decide(self, callback: ApprovalCallback, question: Approval) -> str:
        answer = callback(question)
        if inspect.isawaitable(answer):
            if self.is_blocking:
                if inspect.iscoroutine(answer):
                    answer.close()
                raise TypeError("`on_approval` is async; use AsyncSandbox, or a plain function")
            answer = await answer
        if isinstance(answer, bool):
            return "allow" if answer else "deny"
        if answer not in ("allow", "always", "deny", "wait"):
            raise TypeError(f"`on_approval` returned {answer!r}; return True, False, 'always' or 'wait'")
        return answer


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine of a blocking session."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    coroutine.close()
    raise AssertionError("a blocking call was suspended")


def seconds(timeout: float | None) -> float:
    return FOREVER_SECONDS if timeout is None else min(timeout, FOREVER_SECONDS)


def warn(answer: Json) -> Json:
    for warning in answer.get("warnings", ()):
        warnings.warn(warning, SandboxWarning, stacklevel=2)
    return answer


def _not_open() -> SandboxError:
    return SandboxError("this sandbox is not open yet; use `async with`, or `await` its `open()`")
