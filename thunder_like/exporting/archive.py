"""The container: a zip archive without compression, whose last bytes are a checksum of the rest."""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import os
import secrets
import stat
import struct
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from thunder_like.exporting.errors import ExportError, refusal

FORMAT = "thunder_like export"
VERSION = 1
MANIFEST = "manifest.json"
WEIGHTS = "weights.safetensors"
KERNELS = "kernels.safetensors"

MOST_MANIFEST_BYTES = 1 << 20
MOST_JSON_BYTES = 32 << 20
_MOST_READ_BYTES = 2 << 20  # by `zipfile`, which reads the whole list of members in one go
_CHECKSUM_BYTES = 2 * hashlib.sha256().digest_size  # in hexadecimal, as the archive's comment
_MEMBER_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)


def trace_member(index: int) -> str:
    return f"traces/{index}.json"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a new file beside `path`, which takes its place if all goes well."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder, and `export` writes one file")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"{path} cannot be written, as {path.parent} is not a folder")
    path = path.resolve()
    if path.exists() and not path.is_file():
        raise OSError(f"{path} exists, and is not a regular file")
    temporary = path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}.tmp")
    try:
        temporary.touch(exist_ok=False)
        if path.exists():
            temporary.chmod(stat.S_IMODE(path.stat().st_mode) | stat.S_IWUSR)
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def appending(path: Path) -> Iterator[zipfile.ZipFile]:
    """Add members to an empty file or an archive, and then renew its checksum."""
    with zipfile.ZipFile(path, "a") as members:
        members.comment = bytes(_CHECKSUM_BYTES)
        yield members
    with path.open("r+b") as file:
        file.write(_checksum(file))


def new_member(members: zipfile.ZipFile, name: str) -> IO[bytes]:
    """It has no date, so that the same program gives the same file."""
    return members.open(zipfile.ZipInfo(name), "w", force_zip64=True)


def write_json(members: zipfile.ZipFile, name: str, document: Any) -> None:
    data = json.dumps(document, allow_nan=False, separators=(",", ":")).encode()
    if len(data) > _limit(name):
        raise ExportError(f"the program is too large: {name} would have over {_limit(name)} bytes")
    with new_member(members, name) as member:
        member.write(data)


def parse_json(data: bytes) -> Any:
    return json.loads(data.decode())


class Reader:
    """Making one checks what kind of file it is, its version and its checksum, in that order."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file, self.name = file, name
        self._size = os.fstat(file.fileno()).st_size
        start = file.read(_MEMBER_HEADER.size + len(MANIFEST))
        try:
            self._members = zipfile.ZipFile(_Cautious(file))
            self.manifest = self._read_manifest()
        except ExportError:
            raise
        except _ZIP_ERRORS as error:
            if not (start.startswith(b"PK") and start.endswith(MANIFEST.encode())):
                raise self._foreign(
                    "is not a readable zip archive" if start else "is empty"
                ) from None
            raise refusal(name, f"it is truncated or damaged ({error})") from None
        self._check_version()
        if _checksum(file) != file.read():
            cause = "its checksum is wrong, so it was altered or truncated after it was written"
            raise refusal(name, cause)

    def has(self, name: str) -> bool:
        return name in self._members.namelist()

    def seek(self, name: str) -> tuple[IO[bytes], int]:
        """The file, at the start of a member, and that member's size.

        `zipfile` would copy the bytes once more, and check what the checksum has checked.
        """
        member = self._members.getinfo(name)
        self._file.seek(member.header_offset)
        skipped = sum(_MEMBER_HEADER.unpack(self._file.read(_MEMBER_HEADER.size)))
        end = self._file.seek(skipped, os.SEEK_CUR) + member.file_size
        if member.compress_type != zipfile.ZIP_STORED or end > self._size:
            raise refusal(self.name, f"{name} is compressed, or longer than the file")
        return self._file, member.file_size

    def json_bytes(self, name: str) -> bytes:
        file, size = self.seek(name)
        if size > _limit(name):
            raise refusal(self.name, f"{name} has over {_limit(name)} bytes")
        return file.read(size)

    def _read_manifest(self) -> dict[str, Any]:
        """Through `zipfile`, so that a later version may be compressed and still be recognised."""
        if not self.has(MANIFEST):
            raise self._foreign(f"has no {MANIFEST}")
        method = self._members.getinfo(MANIFEST).compress_type
        if method not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # others expand without limit
            raise self._foreign(f"has its {MANIFEST} compressed")
        with self._members.open(MANIFEST) as member:
            data = member.read(MOST_MANIFEST_BYTES + 1)
        if len(data) > MOST_MANIFEST_BYTES:
            raise self._foreign(f"has a {MANIFEST} of over {MOST_MANIFEST_BYTES} bytes")
        try:
            manifest = parse_json(data)
        except (RecursionError, ValueError):
            raise self._foreign(
                f"has a {MANIFEST} that is not JSON, or is nested too deeply"
            ) from None
        if type(manifest) is not dict or manifest.get("format") != FORMAT:
            raise self._foreign(f"has the {MANIFEST} of another format")
        return manifest

    def _check_version(self) -> None:
        version = self.manifest.get("version")
        if type(version) is not int or version < 1:
            raise refusal(self.name, f"its format version is {version!r}, which is no version")
        if version > VERSION:
            cause = (
                f"its format version {version} is newer than {VERSION}, which this release reads"
            )
            raise refusal(self.name, f"{cause}. Upgrade thunder_like")

    def _foreign(self, detail: str) -> ExportError:
        return refusal(self.name, f"it is not a file that `thunder_like.export` wrote: it {detail}")


class _Cautious:
    """A file that refuses long reads, since a list of members costs many times its size."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.seek, self.tell, self.seekable = file.seek, file.tell, file.seekable

    def read(self, size: int = -1) -> bytes:
        if size > _MOST_READ_BYTES:
            raise zipfile.BadZipFile("its list of members is too long")
        return self._file.read(size if size >= 0 else _MOST_READ_BYTES)


def _limit(name: str) -> int:
    return MOST_MANIFEST_BYTES if name == MANIFEST else MOST_JSON_BYTES


def _checksum(file: IO[bytes]) -> bytes:
    """It leaves the file at the place where the checksum belongs."""
    remaining = file.seek(0, io.SEEK_END) - _CHECKSUM_BYTES
    file.seek(0)
    digest = hashlib.sha256()
    while remaining > 0 and (block := file.read(min(remaining, 1 << 18))):
        digest.update(block)
        remaining -= len(block)
    file.seek(file.tell())  # a buffered file must be told before it turns from reading to writing
    return digest.hexdigest().encode()
