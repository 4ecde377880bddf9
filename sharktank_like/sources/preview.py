"""A model on the hub, seen without its weights: the headers of its files, in sparse files of the same size.

The ordinary readers then give every tensor's exact shape and format. The values mean nothing.
"""

from __future__ import annotations

import contextlib
import math
import os
import tempfile
import urllib.parse
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from tank_runtime.errors import SourceError
from tank_runtime.files.gguf_header import read_header

from . import hub
from .locate import is_hub_id, locate
from .source import Code, Source

_FIRST_BYTES, _MOST_HEADER_BYTES = 1 << 18, 1 << 27
_TIMEOUT_SECONDS = 30
#: A file that ended in zeros would be taken for an unfinished download.
_TAIL = b"\x01" * 256


@contextlib.contextmanager
def previewed(name: str, revision: str | None, code: Code) -> Iterator[Source]:
    """Gives the source itself if it is on this machine, and otherwise its preview."""
    if not is_hub_id(name):
        yield Source(locate(name, revision), name, code)
    elif known := hub.complete_snapshot(name, revision):
        yield Source(known, name, code)
    else:
        model_id, _, tag = name.partition(":")
        with tempfile.TemporaryDirectory(prefix="tank-") as folder:
            yield Source(hub.fetch_model(_Preview(model_id, revision, Path(folder)), tag, code), name, code)


class _Preview(hub.Repository):
    def __init__(self, name: str, revision: str | None, folder: Path) -> None:
        super().__init__(name, revision)
        self._copy = folder

    def fetch(self, name: str) -> Path | None:
        (path := self._copy / name).parent.mkdir(parents=True, exist_ok=True)
        if path.suffix.lower() in (".safetensors", ".gguf", ".bin"):
            return self._copy if self._write_stub(name, path) else None
        if (folder := super().fetch(name)) and not os.path.lexists(path):
            path.symlink_to(folder / name)
        return folder and self._copy

    def _write_stub(self, name: str, path: Path) -> bool:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url, utils

        try:
            about = get_hf_file_metadata(url := hf_hub_url(self.name, name, revision=self.revision))
            # The token is for the hub, and not for the store that it may redirect to.
            same_host = urllib.parse.urlsplit(about.location).netloc == urllib.parse.urlsplit(url).netloc
            with path.open("wb") as file:
                file.truncate(about.size)
            stub = _Stub(path, about.location, utils.build_hf_headers() if same_host else {})
            stub.copy_gguf_header() if path.suffix.lower() == ".gguf" else stub.copy_safetensors_header()
        except SourceError:
            raise
        except Exception as error:  # The client's network errors share no base.
            if getattr(getattr(error, "response", None), "status_code", 0) == 404:
                return False
            raise SourceError(f"Cannot read the header of {name} in {self}: {hub.reason(error)}.") from error
        return True


class _Stub:
    def __init__(self, path: Path, url: str, headers: dict[str, str]) -> None:
        self._path, self._url, self._headers, self._size = path, url, headers, path.stat().st_size
        with path.open("r+b") as file:
            file.seek(max(0, self._size - len(_TAIL)))
            file.write(_TAIL[: self._size])

    def copy_safetensors_header(self) -> None:
        length = 8 + int.from_bytes(self._copy(0, _FIRST_BYTES)[:8], "little")
        if _FIRST_BYTES < length <= _MOST_HEADER_BYTES:
            self._copy(0, length)

    def copy_gguf_header(self) -> None:
        """Nothing says how long the header is, so more is fetched until it ends within what has come."""
        count, end = _FIRST_BYTES * 8, math.inf
        while end > count:
            self._copy(0, count := count * 4)
            try:
                metadata, tensors, end = read_header(self._path)
            except SourceError:
                if count >= min(self._size, _MOST_HEADER_BYTES):
                    raise
        # The model's settings include the values of these.
        for tensor in (tensor for tensor in tensors if tensor.name.startswith("rope_")):
            start = int(end + -end % metadata.get("general.alignment", 32)) + tensor.offset
            self._copy(start, min(4 * math.prod(tensor.shape), _FIRST_BYTES))

    def _copy(self, start: int, count: int) -> bytes:
        request = urllib.request.Request(self._url, headers={"Range": f"bytes={start}-{start + count - 1}"})
        for key, value in self._headers.items():
            request.add_unredirected_header(key, value)
        with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
            # A server that knows no ranges sends the file from its start.
            if response.status != 206 and start + count > _MOST_HEADER_BYTES:
                raise OSError("the server does not send parts of a file")
            data: bytes = (
                response.read(count) if response.status == 206 else response.read(start + count)[start:]
            )
        with self._path.open("r+b") as file:
            file.seek(start)
            file.write(data[: max(0, self._size - start)])
        return data
