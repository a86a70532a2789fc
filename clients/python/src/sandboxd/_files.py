"""A sandbox's files, reached with exactly its rights, and the changes of a copy-on-write workspace."""

from __future__ import annotations

import base64
import contextlib
import errno
import os
import posixpath
import uuid
from collections.abc import Sequence
from typing import Any

from ._connection import Json
from ._options import StrPath, listed
from ._process import User, user_parameter
from ._results import (
    Change,
    Commit,
    FileEdited,
    FileInfo,
    SearchMatch,
    SearchResults,
    as_bytes,
    encode,
    exact_name,
    parse,
)
from ._session import CHUNK_BYTES, Session, warn
from .errors import ConflictError, SandboxError

# As many as the kernel follows.
LINKS = 40


class Files:
    """The file methods of a sandbox. Paths are its own, from its workspace, and failures are Python's `OSError`s.

    With `as_user`, a method has that user's rights, and what it makes is that user's.
    """

    _session: Session

    async def read_bytes(self, path: StrPath, *, limit: int | None = None, as_user: User | None = None) -> bytes:
        """The whole file. One of more than `limit` bytes raises an `OSError` with `EFBIG`, and is not read."""
        return await self._read(path, as_user, limit=limit)

    async def read_text(
        self,
        path: StrPath,
        *,
        encoding: str = "utf-8",
        errors: str = "strict",
        start_line: int | None = None,
        max_lines: int | None = None,
        as_user: User | None = None,
    ) -> str:
        """The whole file, or `max_lines` lines from `start_line`, which counts from 1. Line ends stay as they are."""
        if (start_line, max_lines) != (None, None) and b"\n".decode(encoding, "replace") != "\n":
            raise ValueError(f"lines cannot be counted in {encoding}; read the whole file")
        return (await self._read(path, as_user, start_line=start_line, max_lines=max_lines)).decode(encoding, errors)

    async def write_bytes(
        self, path: StrPath, data: bytes, *, mode: int | None = None, append: bool = False, as_user: User | None = None
    ) -> None:
        """Makes the parent directories, and replaces the file atomically. An existing file keeps its mode."""
        if len(data) > CHUNK_BYTES and not append:
            await self._replace_in_pieces(path, data, mode, as_user)
            return
        for start in range(0, len(data) or 1, CHUNK_BYTES):
            content = encode(data[start : start + CHUNK_BYTES])
            last_mode = _octal(mode) if start + CHUNK_BYTES >= len(data) else None
            await self._on(
                "write_file", path, as_user, content=content, encoding="base64", mode=last_mode, append=append
            )

    async def write_text(
        self, path: StrPath, text: str, *, mode: int | None = None, append: bool = False, as_user: User | None = None
    ) -> None:
        """As `write_bytes`, in UTF-8."""
        await self.write_bytes(path, as_bytes(text), mode=mode, append=append, as_user=as_user)

    async def edit_file(
        self, path: StrPath, old: str | bytes, new: str | bytes, *, all: bool = False, as_user: User | None = None
    ) -> FileEdited:
        """Replaces the one occurrence of `old`, or `all`. None, or several, is a `ConflictError` that shows the lines.

        In text, `\\n` stands for the file's own line ending. Bytes are exact.
        """
        texts = {"old": old, "new": new}
        if not (isinstance(old, str) and isinstance(new, str)):
            texts = {"old": encode(old), "new": encode(new), "encoding": "base64"}
        return parse(FileEdited, await self._on("edit_file", path, as_user, all=all, **texts))

    async def search_files(
        self,
        pattern: str | None = None,
        *,
        glob: str | None = None,
        path: StrPath = ".",
        no_ignore: bool = False,
        max_matches: int | None = None,
        cursor: str | None = None,
        timeout: float | None = None,
        as_user: User | None = None,
    ) -> SearchResults:
        """One page of the lines that match ripgrep's `pattern`, or without one, of the files that match `glob`."""
        paging = {"max_matches": max_matches, "cursor": cursor, "timeout_secs": timeout}
        page = await self._on("search_files", path, as_user, pattern=pattern, glob=glob, no_ignore=no_ignore, **paging)
        matches = [parse(SearchMatch, one, path=exact_name(one, "path")) for one in page["matches"]]
        return parse(SearchResults, {"timed_out": False, "skipped": []} | page, matches=matches)

    async def list_dir(self, path: StrPath = ".", *, as_user: User | None = None) -> list[FileInfo]:
        """Sorted by name. Links in it are not followed."""
        pages = [await self._on("list_dir", path, as_user)]
        while cursor := pages[-1].get("next"):
            pages.append(await self._on("list_dir", path, as_user, cursor=cursor))
        return [_file_info(entry) for page in pages for entry in page["entries"]]

    async def stat(self, path: StrPath, *, follow_symlinks: bool = True, as_user: User | None = None) -> FileInfo:
        return _file_info(await self._on("stat_path", path, as_user, follow=follow_symlinks))

    async def exists(self, path: StrPath, *, as_user: User | None = None) -> bool:
        """False for a link that leads nowhere, as with `os.path.exists`."""
        try:
            await self.stat(path, as_user=as_user)
        except OSError as failure:
            if failure.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                raise
            return False
        return True

    async def realpath(self, path: StrPath, *, as_user: User | None = None) -> str:
        """The absolute path with every link followed. Parts that do not exist are kept as written."""
        rest = posixpath.join(self._session.description["workspace"], path).split("/")
        resolved, links = "/", 0
        while rest:
            step, target = posixpath.normpath(posixpath.join(resolved, rest.pop(0))), None
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                target = (await self.stat(step, follow_symlinks=False, as_user=as_user)).target
            if target is None:
                resolved = step
            elif (links := links + 1) > LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), os.fspath(path))
            else:
                resolved, rest = "/" if target.startswith("/") else resolved, target.split("/") + rest
        return resolved

    async def make_dir(self, path: StrPath, *, mode: int | None = None, as_user: User | None = None) -> None:
        """Makes its parents too. It is no error if it exists."""
        await self._on("make_dir", path, as_user, mode=_octal(mode))

    async def remove(self, path: StrPath, *, recursive: bool = False, as_user: User | None = None) -> None:
        """Removes a file, a link or an empty directory; with `recursive`, any directory."""
        await self._on("remove_path", path, as_user, recursive=recursive)

    async def move(self, path: StrPath, to: StrPath, *, overwrite: bool = False, as_user: User | None = None) -> None:
        await self._on("move_path", path, as_user, to=_path(to), overwrite=overwrite)

    async def symlink(self, target: StrPath, path: StrPath, *, as_user: User | None = None) -> None:
        """Makes `path` a link to `target`, in the order of `os.symlink`."""
        await self._on("make_link", path, as_user, target=_path(target))

    async def chmod(self, path: StrPath, mode: int, *, as_user: User | None = None) -> None:
        await self._on("set_mode", path, as_user, mode=_octal(mode))

    async def changes(self, paths: Sequence[StrPath] | None = None) -> list[Change]:
        """Every change that `apply` would write, the files that git ignores included."""
        pages = await self._pages("list_changes", paths, all=True)
        return [parse(Change, one, path=exact_name(one, "path")) for page in pages for one in page["changes"]]

    async def commits(self) -> list[Commit]:
        """The git commits that the sandbox has and the host lacks. An incomplete list is a `SandboxWarning`."""
        answer = await self._session.call("list_changes")
        for one in answer.get("repositories", ()):
            if cause := one.get("unreadable") or (one["more_commits"] and "there are too many"):
                warn({"warnings": [f"not all commits in {one['path']!r} are listed: {cause}"]})
        return [parse(Commit, one) for one in answer.get("commits", ())]

    async def diff(self, paths: Sequence[StrPath] | None = None) -> str:
        """The changes as a patch that `git apply` takes, without `.git` and what git ignores."""
        return "".join(page["patch"] for page in await self._pages("diff_changes", paths))

    async def apply(
        self,
        paths: Sequence[StrPath] | None = None,
        *,
        force: bool = False,
        overwrite: bool = False,
        merge: bool = False,
    ) -> int:
        """Writes the changes to the host's workspace, all or none, and returns how many.

        `force` takes sensitive ones too. Where the host has changed meanwhile, `merge` merges text files and brings
        commits over as a branch, and `overwrite` replaces the files that are not merged.
        What is left out, a merge without the original, and each branch or ref that is added, is a `SandboxWarning`.
        """
        answers = await self._pages("apply_changes", paths, force=force, overwrite=overwrite, merge=merge or None)
        for answer in answers:
            skipped = [f"not applied: {one['path']!r}: {one['reason']}" for one in answer["skipped"]]
            kept = [f"kept {one['was']} as {one['name']} in {one['repository']!r}" for one in answer.get("rescued", ())]
            more = [f"kept {count} more under refs/sbx"] if (count := answer.get("more_rescued")) else []
            branches = [
                f"the sandbox's {one['was']} is now the branch {one['name']} in {one['repository']!r};"
                f" merge it to take its commits, and {one['files']} changed files that were not written"
                for one in answer.get("branches", ())
            ]
            guessed = [
                f"merged {one['path']!r} from commit {one['base_commit']},"
                " as the version that the sandbox started from is unknown; check the result"
                for one in answer.get("merged", ())
                if "base_commit" in one
            ]
            warn({"warnings": guessed + branches + skipped + kept + more})
        return sum(answer["applied"] for answer in answers)

    async def discard(self, paths: Sequence[StrPath] | None = None, *, force: bool = False) -> None:
        """Drops changes for good, so that the sandbox sees the host's files again."""
        await self._pages("discard_changes", paths, force=force)

    async def _on(self, method: str, path: StrPath, as_user: User | None, **params: Any) -> Json:
        params["as_user"] = user_parameter(as_user)
        try:
            return await self._session.call(method, path=_path(path), path_encoding="base64", **params)
        except OSError as failure:
            failure.filename = os.fspath(path)
            raise

    async def _read(
        self,
        path: StrPath,
        as_user: User | None,
        *,
        limit: int | None = None,
        start_line: int | None = None,
        max_lines: int | None = None,
    ) -> bytes:
        data, version, start = bytearray(), None, {"start_line": start_line}
        most = CHUNK_BYTES if limit is None else min(CHUNK_BYTES, limit + 1)
        while True:
            piece = await self._on(
                "read_file", path, as_user, max_bytes=most, max_lines=max_lines, encoding="base64", **start
            )
            data += (content := base64.b64decode(piece["content"]))
            if limit is not None and max(piece["size"], len(data)) > limit:
                raise OSError(errno.EFBIG, f"the file is over the limit of {limit} bytes", os.fspath(path))
            version = version or piece["version"]
            if version != piece["version"]:
                raise ConflictError(f"{os.fspath(path)!r} changed while it was read; read it when its writer is done")
            if max_lines is not None:
                max_lines -= content.count(b"\n")
            if not piece["truncated"] or max_lines == 0:
                return bytes(data)
            start = {"offset": piece["next_offset"]}

    async def _pages(self, method: str, paths: Sequence[StrPath] | None, **params: Any) -> list[Json]:
        if paths is not None:
            params |= {"paths": list(map(_path, listed("paths", paths))), "path_encoding": "base64"}
            # A filter that matched nothing must not mean everything.
            if not paths:
                return []
        pages = [await self._session.call(method, **params)]
        while cursor := pages[-1].get("next"):
            pages.append(await self._session.call(method, cursor=cursor, **params))
        return pages

    async def _replace_in_pieces(self, path: StrPath, data: bytes, mode: int | None, as_user: User | None) -> None:
        """What one `write_file` does, for a file that does not fit in one request."""
        path = await self.realpath(path, as_user=as_user)
        if await self.exists(path, as_user=as_user):
            # Renaming would not need the right to write to the file.
            await self.write_bytes(path, b"", append=True, as_user=as_user)
            mode = (await self.stat(path, as_user=as_user)).mode if mode is None else mode
        temporary = posixpath.join(posixpath.dirname(path), f".sandboxd-{uuid.uuid4().hex}")
        try:
            await self.write_bytes(temporary, b"", mode=None if mode is None else 0o600, as_user=as_user)
            await self.write_bytes(temporary, data, mode=mode, append=True, as_user=as_user)
            await self.move(temporary, path, overwrite=True, as_user=as_user)
        except BaseException:
            with contextlib.suppress(OSError, SandboxError):
                await self._session.tidy(
                    "remove_path", path=_path(temporary), path_encoding="base64", as_user=user_parameter(as_user)
                )
            raise


def _path(path: StrPath) -> str:
    return encode(os.fsencode(path))


def _octal(mode: int | None) -> str | None:
    return None if mode is None else f"{mode:04o}"


def _file_info(wire: Json) -> FileInfo:
    names = {key: exact_name(wire, key) for key in ("name", "target")}
    return parse(FileInfo, wire, mode=int(wire["mode"], 8), **names)
