"""Keeps a checkpoint that is already at the path whole, until the new one is.

Torch's writers overwrite the files of the same names. Ours get new names, so that nothing changes
for a reader until `.metadata`, which lists them, is replaced. Files with torch's names are never
removed, because an `async_save` may be writing them, and list them later.
"""

import contextlib
import copy
import dataclasses
import os
import pickle
from typing import Any

from torch.distributed.checkpoint.filesystem import FileSystem, FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult

_MARK = "rescue-"  # This text is in the name of each checkpoint file that we write.


class Draft:
    """Stands for a checkpoint that is being written by a writer whose files we do not know."""

    def __init__(self, writer: StorageWriter) -> None:
        self.writer = writer

    def begin(self, plan: SavePlan) -> SavePlan:
        """Prepares for this rank's writes, and returns the plan to follow."""
        return plan

    def publish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        self.writer.finish(metadata=metadata, results=results)

    def discard(self) -> None:
        pass


class _LocalFiles(FileSystem):
    def mkdir(self, path: str | os.PathLike[str]) -> None:
        """Does nothing, so that no folder exists until the ranks' plans have been accepted."""

    def rm_file(self, path: str | os.PathLike[str]) -> None:
        """Removes any file but the old `.metadata`, which a rename then replaces atomically."""
        if os.path.basename(path) != ".metadata":
            super().rm_file(path)


class FilesDraft(Draft):
    writer: FileSystemWriter

    def __init__(self, writer: FileSystemWriter) -> None:
        super().__init__(copy.copy(writer))
        # We write on this thread alone and copy nothing ahead: other threads would use the stuck
        # CUDA stream, and pinning memory can wait for it.
        self.writer.thread_count, self.writer.per_thread_copy_ahead = 1, 0
        self._is_local = type(writer.fs) is FileSystem
        self._files = self.writer.fs = _LocalFiles() if self._is_local else writer.fs
        self._is_new_folder = self._is_local and not os.path.exists(writer.path)
        self._prefix = ""

    def begin(self, plan: SavePlan) -> SavePlan:
        if self._is_local:
            os.makedirs(self.writer.path, exist_ok=True)
        if not hasattr(plan.storage_data, "prefix"):
            return plan  # A subclass names its files in its own way.
        self._prefix = f"{plan.storage_data.prefix}{_MARK}{os.urandom(4).hex()}_"
        named = dataclasses.replace(plan.storage_data, prefix=self._prefix)
        return dataclasses.replace(plan, storage_data=named)

    def publish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        replaced = self._listed_files() if self._prefix else set()
        super().publish(metadata, results)
        with contextlib.suppress(Exception):
            for name in (replaced - _files_of(metadata)) & self._present_files():
                if _MARK in name:
                    self._files.rm_file(self._path_of(name))

    def discard(self) -> None:
        if not self._prefix:
            return
        with contextlib.suppress(Exception):
            for name in self._present_files():
                if name.startswith(self._prefix):
                    self._files.rm_file(self._path_of(name))
            # The next run would take an empty folder for a checkpoint.
            if self._is_new_folder:
                os.rmdir(self.writer.path)

    def _listed_files(self) -> set[str]:
        path = self._path_of(".metadata")
        with contextlib.suppress(Exception), self._files.create_stream(path, "rb") as file:
            return _files_of(pickle.loads(file.read()))
        return set()

    def _present_files(self) -> set[str]:
        return set(map(os.path.basename, self._files.ls(self.writer.path)))

    def _path_of(self, name: str) -> Any:
        return self._files.concat_path(self.writer.path, name)


def draft_for(writer: StorageWriter) -> Draft:
    return FilesDraft(writer) if isinstance(writer, FileSystemWriter) else Draft(writer)


def _files_of(metadata: Metadata) -> set[str]:
    return {each.relative_path for each in metadata.storage_data.values()}
