"""Writing files so that a crash never leaves half of one."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from secrets import token_hex
from typing import BinaryIO

from platformdirs import user_cache_path

from person_search.errors import InputError


@contextmanager
def atomic_write(path: Path, *, private: bool = False) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only once it is whole.

    Only its owner can read a `private` one.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{token_hex(4)}.partial")  # machines share pids
    try:
        partial.touch(0o600 if private else 0o666)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def lock_directory(lock: Path, refusal: str) -> Iterator[None]:
    """Be the only writer in the lock's folder, and clear what a killed one left half-written."""
    from filelock import FileLock, Timeout  # slow to import

    try:
        held = FileLock(lock, mode=0o600).acquire(blocking=False)
    except Timeout as error:
        raise InputError(refusal) from error
    with held:
        for abandoned in lock.parent.rglob(".*.partial"):
            abandoned.unlink()
        yield


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def get_cache_path(name: str) -> Path:
    """Where to keep something that can be made again."""
    return user_cache_path("person_search") / name


def check_writable(path: Path) -> None:
    """Fail before long work, not after it, if its result cannot be saved at `path`."""
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"Cannot write {path}. Give a file's name in a folder that you may write.")
