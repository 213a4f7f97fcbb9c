"""A content-addressed cache on disk. Whatever goes wrong with it only costs time.

Its entries are executed, so it is used only if no other user can write to it.
"""

import contextlib
import hashlib
import os
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

import platformdirs

FORMAT = "v1"
SIZE_LIMIT = 256 << 20
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_WRITES_BETWEEN_TRIMS = 256

_writes = 0
_recordings: dict[int, dict[str, bytes]] = {}
_overlays: list[weakref.ref["Overlay"]] = []


class Overlay:
    """Entries that `read` finds while this object lives. They never reach the disk."""

    def __init__(self, entries: dict[str, bytes]) -> None:
        self.entries = entries
        _overlays.append(weakref.ref(self, _overlays.remove))


@contextlib.contextmanager
def recording() -> Iterator[dict[str, bytes]]:
    """Collects every entry that is read or written meanwhile, by any thread."""
    entries: dict[str, bytes] = {}
    _recordings[id(entries)] = entries
    try:
        yield entries
    finally:
        del _recordings[id(entries)]


def key_for(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


def folder() -> Path:
    chosen = os.environ.get("THUNDER_LIKE_CACHE_DIR")
    return Path(chosen or platformdirs.user_cache_dir("thunder_like", appauthor=False), FORMAT)


def read(key: str) -> bytes | None:
    overlays = filter(None, [reference() for reference in _overlays.copy()])
    data = next((x.entries[key] for x in overlays if key in x.entries), None) or _read_file(key)
    if data is not None:
        _record(key, data)
    return data


def _record(key: str, data: bytes) -> None:
    for entries in _recordings.copy().values():
        entries[key] = data


def _read_file(key: str) -> bytes | None:
    path = folder() / key
    try:
        if not _is_private(path.parent.stat()):
            return None
        with path.open("rb") as file:
            stored = file.read() if _is_private(os.fstat(file.fileno())) else b""
    except OSError:
        return None
    data = stored[_CHECKSUM_BYTES:]
    if stored[:_CHECKSUM_BYTES] != _checksum(key, data):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # the entries used longest ago are the first to go
    return data


def write(key: str, data: bytes) -> None:
    global _writes
    _record(key, data)
    directory = folder()
    with contextlib.suppress(OSError):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_private(directory.stat()):
            return
        if _writes % _WRITES_BETWEEN_TRIMS == 0:
            _trim(directory)
        _writes += 1
        descriptor, temporary = tempfile.mkstemp(dir=directory)
        try:
            with open(descriptor, "wb") as file:
                file.write(_checksum(key, data) + data)
            os.replace(temporary, directory / key)
        except OSError:
            os.unlink(temporary)


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


def _is_private(status: os.stat_result) -> bool:
    return os.name != "posix" or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def _trim(directory: Path) -> None:
    entries = []
    for entry in os.scandir(directory):
        with contextlib.suppress(OSError):  # another process may be trimming too
            status = entry.stat()
            entries.append((status.st_mtime, status.st_size, entry.path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > SIZE_LIMIT:
            with contextlib.suppress(OSError):
                os.unlink(path)
