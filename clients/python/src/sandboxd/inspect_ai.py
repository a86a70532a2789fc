"""A sandbox provider for Inspect: `Task(sandbox="sandboxd")`. Needs `sandboxd[inspect]`.

Each sample gets a sandbox with a private empty workspace. `sandbox=("sandboxd", PROFILE)` names a profile or its file.
"""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Iterator
from typing import Literal, overload

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)

from . import AsyncSandbox, DaemonLostError, SandboxGoneError
from ._results import as_bytes


@sandboxenv(name="sandboxd")
class SandboxdEnvironment(SandboxEnvironment):
    def __init__(self, box: AsyncSandbox) -> None:
        super().__init__()
        self.box = box

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        if not isinstance(config, str | None):
            raise TypeError("sandboxd's configuration is a profile's name, or the path of its TOML file")
        profile = f"./{config}" if config and config.endswith(".toml") and "/" not in config else config
        return {"default": cls(await AsyncSandbox(None, profile=profile or "default").open())}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            await environment.as_type(SandboxdEnvironment).box.close()

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        most = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        with _available():
            await self._check(user)
            ran = await self.box.run(cmd, stdin=input or b"", cwd=cwd, env=env, timeout=timeout, max_output_bytes=most)
        if ran.timed_out:
            message = f"the command was killed after {timeout} s"
            raise SandboxTimeoutError(message, ran.stdout + ran.stderr, reason="command")
        if ran.errno == "EACCES":
            raise PermissionError(errno.EACCES, ran.stderr.strip(), cmd[0])
        if ran.truncated:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR, ran.stdout + ran.stderr)
        return ExecResult(ran.ok, ran.exit_code, ran.stdout, ran.stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        with _available():
            await self._check(user)
            await self.box.write_bytes(file, as_bytes(contents))

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        try:
            with _available():
                await self._check(user)
                data = await self.box.read_bytes(file, limit=SandboxEnvironmentLimits.MAX_READ_FILE_SIZE)
        except OSError as failure:
            if failure.errno == errno.EFBIG:
                raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None) from failure
            raise
        return data.decode() if text else data

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        await self._check(user)
        return SandboxConnection(type="sandboxd", command=f"sbx shell {self.box.id}")

    async def _check(self, user: str | None) -> None:
        if user is not None and user not in (await self.box.run("id -u; id -un")).stdout.split():
            raise SandboxUserUnsupportedError(f"a sandboxd sandbox has one user, and it is not {user!r}")


@contextlib.contextmanager
def _available() -> Iterator[None]:
    try:
        yield
    except (SandboxGoneError, DaemonLostError) as gone:
        raise SandboxUnavailableError(str(gone)) from gone
