"""A terminal in a sandbox, driven by patterns, keys and its screen."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from typing import Any, Literal

from ._connection import Json
from ._results import Case, Denial, Executed, Highlight, Match, Reached, Screen, as_bytes, encode, parse
from ._session import Session, seconds, warn
from .errors import BusyError, ExpectError

# How much of what was read a failure shows: a few screens.
TRANSCRIPT_CHARACTERS = 16 << 10


class AsyncTerminal:
    """An interactive program on a PTY. Leaving its `with` block ends all that was started in it.

    Patterns are in the syntax of Rust's `regex`, which is Python's without look-around and back-references. They
    are held against clean text: no escape sequences, `\\n` line ends, and not the echo of what was sent.
    """

    def __init__(self, session: Session, session_id: str) -> None:
        self._session = session
        self._transcript = ""
        self.session_id = session_id
        """What `sbx attach` takes."""

    async def send(self, text: str | bytes, *, secret: bool = False) -> None:
        """Types `text`. A `secret` waits until the program is ready for it, and is kept out of all output.

        In a `str`, `\\n` and `\\r\\n` press Enter. `bytes` are typed as they are.

        Raises `BusyError` if the program stops reading before it has taken all.
        """
        length, written = len(as_bytes(text)), 0
        for part in _parts(text):
            typed = {"input": part} if isinstance(part, str) else {"input": encode(part), "encoding": "base64"}
            count = (await self._call("shell_write", **typed, secret=secret))["written"]
            written += count
            if count < len(as_bytes(part)):
                raise BusyError(
                    f"the program took only {written} of {length} bytes, as it is not reading; wait, or signal it"
                )

    async def send_line(self, text: str = "", *, secret: bool = False) -> None:
        """Types `text` and presses Enter."""
        await self.send(text + "\n", secret=secret)

    async def press(self, *keys: str) -> None:
        """Presses keys such as `Up`, `C-c` and `Enter`."""
        await self._call("shell_keys", keys=keys)

    async def read(self, *, timeout: float | None = 0) -> str:
        """Returns the unread output, waiting up to `timeout` if there is none."""
        output: str = (await self._call("shell_read", wait_ms=seconds(timeout) * 1000))["output"]
        self._remember(output)
        return output

    async def expect(
        self, pattern: str, *, timeout: float | None = 30, check: bool = True, match_echo: bool = False
    ) -> Match:
        """Reads through the first match. A miss reads nothing, and raises `ExpectError` unless `check` is false."""
        found = await self._call("shell_expect", pattern=pattern, timeout_secs=seconds(timeout), match_echo=match_echo)
        return await self._judge(parse(Match, found), [pattern], check=check)

    async def expect_cases(self, cases: Sequence[Case], *, timeout: float | None = 30, check: bool = True) -> Match:
        """As `expect`, for the first listed case that matches. One tagged `fail` raises as a miss does."""
        listed = [dataclasses.asdict(case) for case in cases]
        found = await self._call("shell_expect_cases", cases=listed, timeout_secs=seconds(timeout))
        return await self._judge(parse(Match, found), [case.pattern for case in cases], check=check)

    async def exec(self, command: str, *, timeout: float | None = 30) -> Executed:
        """Runs a command in this terminal's shell. It is left running if it asks for input or time runs out."""
        answer = await self._call("shell_exec", command=command, timeout_secs=seconds(timeout))
        executed = parse(Executed, warn(answer), **_remarks(answer))
        self._remember(f"$ {command}\n{executed.output}")
        return executed

    async def wait(
        self, until: Literal["input", "idle", "command", "exit", "handback"] = "exit", *, timeout: float | None = 30
    ) -> Reached:
        """Waits for the terminal to reach a state, and reads the output until then."""
        answer = await self._call("shell_wait", until=until, timeout_secs=seconds(timeout))
        state = parse(Reached, answer, **_remarks(answer))
        if state:
            self._remember(state.output)
        return state

    async def signal(self, signal: int | str = "SIGINT") -> None:
        """Signals the foreground job."""
        await self._call("shell_signal", signal=signal)

    async def screen(self) -> Screen:
        screen = await self._call("shell_screen")
        return parse(
            Screen,
            screen,
            cursor=(screen["cursor"]["row"], screen["cursor"]["col"]),
            highlights=tuple(parse(Highlight, run) for run in screen.get("highlights", ())),
            omitted_highlights=screen.get("omitted_highlights", 0),
        )

    async def resize(self, rows: int, cols: int) -> None:
        await self._call("shell_resize", rows=rows, cols=cols)

    async def close(self) -> int | None:
        """Hangs up, and returns the program's exit code."""
        code: int | None = (await self._call("shell_close"))["exit_code"]
        return code

    async def __aenter__(self) -> AsyncTerminal:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.tidy("shell_close", session_id=self.session_id)

    async def _call(self, method: str, **params: Any) -> Json:
        return await self._session.call(method, session_id=self.session_id, **params)

    def _remember(self, output: str) -> None:
        self._transcript = (self._transcript + output)[-TRANSCRIPT_CHARACTERS:]

    async def _judge(self, match: Match, patterns: Sequence[str], *, check: bool) -> Match:
        transcript = (self._transcript + match.output)[-TRANSCRIPT_CHARACTERS:]
        if match and match.tag != "next":
            self._transcript = transcript
        if match.reason == "eof":
            await self._session.check_alive()
        if not check or (match and match.tag != "fail"):
            return match
        wanted = " or ".join(map(repr, patterns))
        if match:
            problem = f"{match[0]!r} matched a case that is tagged `fail`"
        elif match.reason == "eof":
            problem = f"the program exited with {match.exit_code} before {wanted} appeared"
        else:
            problem = f"time ran out before {wanted} appeared"
        screen = str(await self.screen())
        failure = ExpectError(_printable(f"{problem}\n--- transcript ---\n{transcript}\n--- screen ---\n{screen}"))
        failure.reason, failure.transcript, failure.screen = match.reason or "fail", transcript, screen
        raise failure


def _remarks(answer: Json) -> dict[str, Any]:
    """The fields that the daemon sends only when they say something."""
    denials = tuple(parse(Denial, denial) for denial in answer.get("denials", ()))
    return {"denials": denials, "uncertain": answer.get("uncertain", False)}


def _parts(text: str | bytes) -> list[str | bytes]:
    """JSON cannot carry a `str` with escaped bytes, as `os.listdir` gives. Its lines go as bytes, between Enters."""
    if not isinstance(text, str) or not re.search("[\udc80-\udcff]", text):
        return [text]
    return [part if part.endswith("\n") else as_bytes(part) for part in re.split(r"(\r?\n)", text) if part]


def _printable(text: str) -> str:
    """A program's output must not drive the terminal that shows the failure."""
    return re.sub(r"[^\n\t -~]", lambda found: found[0] if found[0].isprintable() else ascii(found[0])[1:-1], text)
