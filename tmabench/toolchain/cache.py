"""A content-addressed cache on disk. An entry appears by rename, so processes share it with no lock."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from tmabench.toolchain.tools import ToolchainError

_FORMAT = "v1"
_DIGEST_BYTES = 32


def cache_folder() -> Path:
    return Path(os.environ.get("TMABENCH_CACHE") or Path.home() / ".cache" / "tmabench")


def content_hash(content: str | bytes) -> str:
    return hashlib.sha256(content.encode() if isinstance(content, str) else content).hexdigest()


def cached(kind: str, key: Sequence[str], compute: Callable[[], bytes]) -> bytes:
    """The bytes stored under `key`, which must name all that they depend on. A damaged entry is computed again."""
    name = content_hash("\0".join(key))
    path = cache_folder() / _FORMAT / kind / name[:2] / name
    try:
        entry = path.read_bytes()
    except OSError:
        entry = b""
    if hashlib.sha256(entry[_DIGEST_BYTES:]).digest() == entry[:_DIGEST_BYTES]:
        return entry[_DIGEST_BYTES:]
    content = compute()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(content).digest() + content)
        Path(file.name).replace(path)
    except OSError as error:
        raise ToolchainError(
            f"the build cache {cache_folder()} can't be written ({error.strerror}): "
            "set TMABENCH_CACHE to another folder"
        ) from None
    return content
