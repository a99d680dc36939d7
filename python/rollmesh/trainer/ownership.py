"""Keeps a manifest of the files that a run has written, so that it overwrites none of the user's.

A file is the run's own while it has the checksum that the manifest lists, so one that the user has
edited or replaced is the user's, as is any symbolic link. A file enters the manifest before it is
renamed into place, so that after a crash the run still recognises it.
"""

import contextlib
import json
import os
import shutil
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, field_validator

from rollmesh.errors import InputError
from rollmesh.system import files, run_files

# The format of the run's folder. Checkpoints have a version of their own.
FORMAT_VERSION = 2


class ForeignFileError(InputError):
    """The run would have to change a file that is not its own."""


class _Entry(BaseModel):
    size: int
    checksum: str
    # While the file has this `files.stamp`, it need not be read again.
    stamp: str = ""
    # True for a log that is being written. Whatever follows its first `size` bytes belongs to the
    # run too.
    grows: bool = False


class _Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    # The run's id appears in the names of its temporary files, and in its checkpoints.
    id: str = Field(default_factory=files.new_tag, pattern="^[0-9a-f]{16}$")
    run: dict[str, Any] = {}
    files: dict[str, _Entry] = {}
    # Files that are being written. After a crash, each may or may not have replaced its entry in
    # `files`.
    pending: dict[str, _Entry] = {}

    @field_validator("files", "pending")
    @classmethod
    def _stay_inside(cls, entries: dict[str, _Entry]) -> dict[str, _Entry]:
        if any(Path(name).is_absolute() or ".." in Path(name).parts for name in entries):
            raise ValueError("a path leads out of the folder")
        return entries


class _Log:
    """The size and the running hash of a log, as far as this process has checked or written it."""

    def __init__(self, path: Path, size: int) -> None:
        self.size = size
        self.hash = files.hash_start(path, size)

    def describe(self, *, grows: bool) -> _Entry:
        return _Entry(size=self.size, checksum=self.hash.hexdigest(), grows=grows)


class OwnedFiles:
    """Writes and deletes a run's files, and keeps its manifest. Names are relative to the run's
    folder. The manifest is first written with the first change."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.has_manifest = os.path.lexists(folder / run_files.MANIFEST)
        self._manifest = (
            _read_manifest(folder / run_files.MANIFEST) if self.has_manifest else _Manifest()
        )
        self._entries = self._manifest.files
        self._logs: dict[str, _Log] = {}
        self._lock = threading.RLock()  # workers' output arrives on another thread
        self._is_changed = self._is_closed = False
        for name, entry in self._manifest.pending.items():
            if self._matches(name, entry):
                self._entries[name] = entry
        self._manifest.pending = {}

    @property
    def id(self) -> str:
        return self._manifest.id

    @property
    def record(self) -> dict[str, Any]:
        """The run's settings and inputs. They are stored with the next change, or by `save`."""
        return self._manifest.run

    @record.setter
    def record(self, record: dict[str, Any]) -> None:
        self._manifest.run = record

    def listed(self, folder: str) -> list[str]:
        """Returns the names that the run has written under a folder, even if the files have since
        changed or gone."""
        with self._lock:
            return sorted(name for name in self._entries if name.startswith(f"{folder}/"))

    def is_listed(self, name: str) -> bool:
        return name in self._entries

    def owns(self, name: str) -> bool:
        return name in self._entries and self._matches(name, self._entries[name])

    def is_foreign(self, name: str) -> bool:
        return os.path.lexists(self.folder / name) and not self.owns(name)

    def require(self, names: Iterable[str]) -> None:
        """Raises ForeignFileError if any of the names belongs to a file that is not the run's."""
        for name in names:
            if self.is_foreign(name):
                raise self._refusal(name)

    def adopt(self, name: str, *, grows: bool = False) -> None:
        """Lists a file that the run wrote before it had a manifest."""
        path = self.folder / name
        if path.is_file() and not path.is_symlink():
            self._entries[name] = _describe(path).model_copy(update={"grows": grows})

    def write(self, name: str, content: str | bytes, *, grows: bool = False) -> None:
        data = content.encode() if isinstance(content, str) else content
        entry = _Entry(size=len(data), checksum=files.Hash(data).hexdigest(), grows=grows)
        with self._lock:
            self.require([name])
            self._logs.pop(name, None)
            with self._adding({name: entry}):
                (self.folder / name).parent.mkdir(exist_ok=True)
                files.write_whole(self.folder / name, data, self.id)

    def append(self, name: str, content: str | bytes) -> None:
        data = content.encode() if isinstance(content, str) else content
        path = self.folder / name
        with self._lock, files.writing(path):
            if not path.is_file() or not path.stat().st_size:
                # A log is recognised by the checksum of its first bytes, so those must enter the
                # manifest.
                if data and not self._is_closed:
                    self.write(name, data, grows=True)
                return
            log = self._open_log(name)
            with path.open("ab") as file:
                file.write(data)
            log.hash.update(data)
            log.size += len(data)

    def cut(self, name: str, size: int) -> None:
        """Keeps the first `size` bytes of a log."""
        path = self.folder / name
        with self._lock:
            if not size:
                self.write(name, b"")
            elif size < path.stat().st_size:
                self._open_log(name)
                log = self._logs[name] = _Log(path, size)
                self._entries[name] = log.describe(grows=True)
                self.save()
                os.truncate(path, size)

    def remove(self, name: str) -> None:
        """Deletes the file if it is the run's own, and forgets it in any case."""
        with self._lock:
            if self.owns(name):
                (self.folder / name).unlink()
            self._logs.pop(name, None)
            self._entries.pop(name, None)
            self._is_changed = True

    @contextlib.contextmanager
    def write_folder(self, name: str) -> Iterator[Path]:
        """Yields an empty folder, whose files then replace the run's own files under `name`.

        Other files there stay. The logs are synced to disk before the new files appear.
        """
        path = self.folder / name
        with files.staging(path, self.id) as partial:
            yield partial
            files.sync_folder(partial)
            new = {
                f"{name}/{each}": _describe(partial / each) for each in files.list_files(partial)
            }
            self.require(new)
            with self._lock:
                self._sync_logs(grows=True)
                with self._adding(new):
                    self._remove_each(name)  # old files go first, so that old and new never mix
                    files.publish(partial, path)

    def remove_folder(self, name: str) -> None:
        """Deletes the run's own files in a folder. A folder that is a symbolic link is left
        whole."""
        path, listed = self.folder / name, self.listed(name)
        if path.is_dir() and not path.is_symlink():
            if all(self.owns(f"{name}/{each}") for each in files.list_files(path)):
                # The folder is renamed first, so that a half-deleted folder is never taken for a
                # whole one.
                shutil.rmtree(path.rename(files.partial_path(path, self.id)))
            else:
                self._remove_each(name)
        self._forget(listed)

    def set_aside(self, name: str, ending: str) -> Path:
        """Renames one of the run's folders to an unused name, and drops it from the manifest."""
        aside, count = self.folder / f"{name}.{ending}", 1
        while os.path.lexists(aside):
            count += 1
            aside = self.folder / f"{name}.{ending}-{count}"
        (self.folder / name).rename(aside)
        self._forget(self.listed(name))
        return aside

    def scratch(self) -> contextlib.AbstractContextManager[Path]:
        """Returns a context manager for an empty temporary folder."""
        return files.staging(self.folder, self.id)

    def remove_leftovers(self) -> None:
        """Deletes the temporary files that a killed run has left."""
        pattern = files.partial_path(Path("*"), self.id).name
        with self._lock:
            for depth in ("", "*/", f"{run_files.CHECKPOINTS}/*/"):
                for path in list(self.folder.glob(depth + pattern)):
                    if path.is_dir():
                        shutil.rmtree(path, ignore_errors=True)
                    else:
                        path.unlink()

    def save(self) -> None:
        with self._lock:
            content = files.seal(self._manifest.model_dump(mode="json"))
            files.write_whole(self.folder / run_files.MANIFEST, content, self.id)
            self._is_changed = self.has_manifest = True

    def close(self, still_growing: str) -> None:
        """Records where each log ends, so that later additions by the user are noticed. Logs under
        the folder `still_growing` may still be appended to."""
        with self._lock:
            self._is_closed = True
            # If saving fails, the manifest stays as it would after a crash, which is safe.
            with contextlib.suppress(OSError):
                if self._is_changed:
                    for name, entry in self._entries.items():
                        entry.grows &= not self._is_as_listed(name)
                    self._sync_logs(grows=False)
                    for name in self.listed(still_growing):
                        self._entries[name].grows = True
                    self.save()

    def _refusal(self, name: str) -> ForeignFileError:
        if self.is_listed(name):
            return ForeignFileError(
                f"{self.folder / name} has been changed since the run wrote it, so the run will "
                "not write there. Move it away, and repeat the command."
            )
        return ForeignFileError(
            f"{self.folder} already holds {name}, which this run did not write. Choose another "
            "`output`, or move it away."
        )

    def _is_as_listed(self, name: str) -> bool:
        path = self.folder / name
        return path.is_file() and path.stat().st_size == self._entries[name].size

    def _matches(self, name: str, entry: _Entry) -> bool:
        path = self.folder / name
        if path.is_symlink() or not path.is_file():
            return False
        if entry.grows:
            return files.hash_start(path, entry.size).hexdigest() == entry.checksum
        return path.stat().st_size == entry.size and (
            files.stamp(path) == entry.stamp or files.checksum(path) == entry.checksum
        )

    @contextlib.contextmanager
    def _adding(self, entries: dict[str, _Entry]) -> Iterator[None]:
        """Lists the entries as pending while the `with` body moves their files into place."""
        self._manifest.pending = entries
        self.save()
        try:
            yield
        except BaseException:
            self._entries |= {
                name: entry for name, entry in entries.items() if self._matches(name, entry)
            }
            raise
        for name, entry in entries.items():
            entry.stamp = files.stamp(self.folder / name)
        self._entries |= entries
        self._manifest.pending = {}

    def _open_log(self, name: str) -> _Log:
        path = self.folder / name
        if log := self._logs.get(name):
            if path.is_symlink() or path.stat().st_size != log.size:
                raise self._refusal(name)
            return log
        self.require([name])
        if path.stat().st_nlink > 1:  # a backup made of hard links must not change with it
            shutil.copyfile(path, files.partial_path(path, self.id)).replace(path)
        log = _Log(path, path.stat().st_size)
        if not self._entries[name].grows:
            self._entries[name] = log.describe(grows=True)
            self.save()
        self._logs[name] = log
        self._is_changed = True
        return log

    def _sync_logs(self, *, grows: bool) -> None:
        for name, log in self._logs.items():
            path = self.folder / name
            # The sizes differ after a failed write.
            if path.is_file() and path.stat().st_size == log.size:
                files.sync(path)
                self._entries[name] = log.describe(grows=grows)

    def _remove_each(self, folder: str) -> None:
        for name in sorted(self.listed(folder), key=files.is_marker, reverse=True):
            self.remove(name)
            if (parent := (self.folder / name).parent) != self.folder / folder:
                with contextlib.suppress(OSError):
                    parent.rmdir()

    def _forget(self, names: Iterable[str]) -> None:
        with self._lock:
            for name in names:
                self._entries.pop(name, None)
            self._is_changed = True


def _describe(path: Path) -> _Entry:
    # The stamp outlasts a rename of the file's folder. So after a crash, a checkpoint that is still
    # listed as pending is recognised without being read.
    stamp = files.stamp(path)
    return _Entry(size=path.stat().st_size, checksum=files.checksum(path), stamp=stamp)


def _read_manifest(path: Path) -> _Manifest:
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
        content = json.loads(path.read_bytes())
        if (version := content["format_version"]) > FORMAT_VERSION:
            raise InputError(
                f"{path.parent} has format {version}, but this Rollmesh reads {FORMAT_VERSION}. "
                "Upgrade it."
            )
        if files.is_sealed(content):
            return _Manifest.model_validate(content)
    raise InputError(
        f"{path} is damaged, or is not a run's, so the files beside it cannot be told from yours. "
        "Put it back, or choose another `output`."
    )
