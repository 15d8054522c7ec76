"""Atomic file replacement, and temporary directories that a signal handler can remove."""

import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from cp_frames.errors import InputError

_temporary_directories: list[Path] = []
_lock = threading.Lock()


def create_temporary_directory(parent: Path | None = None) -> TemporaryDirectory[str]:
    """Create a directory that exists as long as the returned object."""
    with _lock:
        directory = TemporaryDirectory(prefix=".cp-frames-", dir=parent)
        _temporary_directories.append(Path(directory.name))
    return directory


def remove_temporary_directories() -> None:
    """Remove all temporary directories and block new ones. Call only before the process exits."""
    _lock.acquire()
    for path in filter(Path.exists, _temporary_directories):
        # The rename keeps a running writer from adding a file during the removal.
        shutil.rmtree(path.rename(f"{path}-removed"), ignore_errors=True)


def validate_output_path(address: str, target: Path, *, allow_read_only: bool = False) -> None:
    is_writable = target.is_file() and (allow_read_only or os.access(target, os.W_OK))
    if target.exists() and not is_writable:
        raise InputError(
            "output_not_writable",
            t"{address!r} is a directory, a device or read-only. Name another file.",
        )
    if not target.parent.is_dir():
        raise InputError(
            "output_directory_not_found",
            t"The directory of {address!r} does not exist. Create it first.",
        )


@contextmanager
def replace_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block raises no exception.

    It has the same file name and does not exist yet. Symbolic links are followed, and an existing
    file's owner, group and permissions are preserved.
    """
    target = Path(path).resolve()
    validate_output_path(os.fspath(path), target, allow_read_only=True)
    with create_temporary_directory(target.parent) as directory:
        temporary_path = Path(directory, Path(path).name)
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            _copy_ownership(target, temporary_path)
            # Unlike copymode, copystat includes access control lists. It also copies the mtime.
            shutil.copystat(target, temporary_path)
            os.utime(temporary_path)
        temporary_path.replace(target)
    _sync_directory(target.parent)


def _copy_ownership(source: Path, destination: Path) -> None:
    """Copy the group and the owner separately, since only root may change the owner."""
    if hasattr(os, "chown"):
        metadata = source.stat()
        for user_id, group_id in ((-1, metadata.st_gid), (metadata.st_uid, -1)):
            with suppress(OSError):
                os.chown(destination, user_id, group_id)


def _sync_directory(directory: Path) -> None:
    """Make a rename durable. Windows and some network file systems cannot sync a directory."""
    with suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
