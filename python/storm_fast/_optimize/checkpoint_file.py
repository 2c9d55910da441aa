"""The container format of a checkpoint, and its atomic replacement on disk.

A file contains a line with the format version, a JSON header line, the arrays that the header
references as little-endian float64, and the SHA-256 digest of all preceding bytes.
"""

from __future__ import annotations

import hashlib
import os
import re
from typing import Any, BinaryIO

import numpy as np

# Increment when the meaning of a stored value changes, and continue to read older versions.
FORMAT_VERSION = 1

_VERSION_LINE = b"storm_fast checkpoint %d\n" % FORMAT_VERSION
_VERSION_PATTERN = re.compile(rb"storm_fast checkpoint (\d+)\n")
_DIGEST_SIZE = hashlib.sha256().digest_size


def encode_record(record: dict[str, Any]) -> bytes:
    """Serialise `record`, which contains JSON values and flat float arrays."""
    import json  # Deferred to reduce the package's import time.

    arrays: list[Any] = []

    def encode_array(array: Any) -> dict[str, int]:
        arrays.append(np.ascontiguousarray(array, "<f8"))
        return {"floats": len(array)}

    header = json.dumps(record, default=encode_array, allow_nan=False).encode()
    content = b"".join([_VERSION_LINE, header, b"\n", *arrays])
    return content + hashlib.sha256(content).digest()


def decode_record(file: BinaryIO) -> Any:
    """Return the record in `file`, or raise ValueError if the file is invalid."""
    import json

    version_line = file.readline(64)
    match = _VERSION_PATTERN.fullmatch(version_line)
    if not match:
        if _VERSION_LINE.startswith(version_line):
            raise ValueError("it is truncated")
        raise ValueError("it is not a storm_fast checkpoint")
    if int(match[1]) > FORMAT_VERSION:
        raise ValueError(
            f"it has the newer format {int(match[1])}, and this release reads up to format "
            f"{FORMAT_VERSION}; upgrade storm_fast"
        )
    header, body = file.readline(), memoryview(file.read())
    array_bytes, digest = body[:-_DIGEST_SIZE], hashlib.sha256(version_line + header)
    digest.update(array_bytes)
    if digest.digest() != body[-_DIGEST_SIZE:]:
        raise ValueError("it is truncated or corrupted")

    def decode_array(json_object: dict[str, Any]) -> Any:
        nonlocal array_bytes
        if json_object.keys() != {"floats"}:
            return json_object
        array = np.frombuffer(array_bytes, "<f8", json_object["floats"])
        array_bytes = array_bytes[array.nbytes :]
        return array.astype(np.float64)

    return json.loads(header, object_hook=decode_array)


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Replace `path` so that a crash leaves either its previous content or all of `content`."""
    from pathlib import Path  # Deferred to reduce the package's import time.

    # For a symbolic link, replace its target and preserve the link.
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise ValueError(f"cannot save to {os.fspath(path)!r}, which is not a regular file")
    temporary_path = target.with_name(f".{target.name:.40}.{os.urandom(6).hex()}.tmp")
    try:
        with temporary_path.open("xb") as file:
            if target.exists():
                temporary_path.chmod(target.stat().st_mode)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)
    # The rename is durable only once the directory is synced. Windows cannot open a directory.
    if os.name == "posix":
        descriptor = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
