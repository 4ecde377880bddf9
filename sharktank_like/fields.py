"""Settings as people save them: with nulls, and with numbers and booleans in quotes."""

from __future__ import annotations

import dataclasses
import json
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from tank_runtime.errors import SourceError
from tank_runtime.files.textfiles import read_text, refuse_lfs_pointer

_REQUIRED: Any = dataclasses.MISSING
_KINDS = {int: "a whole number", float: "a finite number", bool: "true or false", str: "a string"}


def read_start(path: Path, size: int) -> bytes:
    """Reads up to `size` bytes of a file that is neither missing nor a stand-in for the real one."""
    try:
        if path.exists() and not path.is_file():
            raise SourceError(f"{path} is not a file.")
        refuse_lfs_pointer(path)
        with path.open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise SourceError(f"Cannot read {path}: {error.strerror}.") from error


class Fields:
    """A table of settings. A null counts as absent, and every error names the file and the key."""

    def __init__(self, values: Any, where: str, prefix: str = "") -> None:
        if not isinstance(values, Mapping):
            raise SourceError(f"{where}: {prefix.rstrip('.') or 'the file'} must be a table of settings.")
        self.values = {key: value for key, value in values.items() if value is not None}
        #: The null keys are kept, as for a few settings a null means "off" and absence means a default.
        self.nulls = values.keys() - self.values.keys()
        self.where, self._prefix = where, prefix
        self._read: set[str] = set()

    @staticmethod
    def from_json(text: str | bytes, where: str) -> Fields:
        try:
            return Fields(json.loads(text), where)
        except (ValueError, RecursionError) as error:
            raise SourceError(f"{where} is not valid JSON: {error}.") from error

    @staticmethod
    def from_file(path: Path) -> Fields:
        read_start(path, 0)
        return Fields.from_json(read_text(path), str(path))

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def get(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        """Returns the value as `kind`, which is a scalar type, a tuple or a dataclass, perhaps optional."""
        self._read.add(key)
        if key in self.values:
            return self._convert(key, self.values[key], kind)
        if default is _REQUIRED:
            raise self.error(key, "is missing")
        return default

    def with_defaults(self, defaults: Mapping[str, Any]) -> Fields:
        return Fields(dict.fromkeys(self.nulls) | dict(defaults) | self.values, self.where, self._prefix)

    def with_values(self, values: Mapping[str, Any]) -> Fields:
        return Fields(dict.fromkeys(self.nulls) | self.values | dict(values), self.where, self._prefix)

    def table(self, key: str) -> Fields:
        """Returns the table under `key`, which is empty if there is none."""
        self._read.add(key)
        return Fields(self.values.get(key, {}), self.where, f"{self._prefix}{key}.")

    def refuse_unread(self) -> None:
        for key in self.values:
            if key not in self._read:
                raise self.error(key, "is not a setting that tank knows")

    def error(self, key: str, problem: str) -> SourceError:
        return SourceError(f"{self.where}: {self._prefix}{key} {problem}.")

    def _convert(self, key: str, value: Any, kind: Any) -> Any:
        if dataclasses.is_dataclass(kind):
            return self.table(key).build(kind)
        if typing.get_origin(kind) is tuple and not isinstance(value, list):
            value = [value]
        try:
            return _converted(value, kind)
        except (ValueError, OverflowError) as error:
            problem = (
                f"must be {_KINDS[kind]}, not {value!r:.60}" if kind in _KINDS else f"is not valid: {error}"
            )
            raise self.error(key, problem) from None

    def build(self, cls: Any) -> Any:
        """Converts the whole table to the dataclass `cls`."""
        hints = typing.get_type_hints(cls)
        values = {f.name: self.get(f.name, hints[f.name], f.default) for f in dataclasses.fields(cls)}
        self.refuse_unread()
        return cls(**values)


def _converted(value: Any, kind: Any) -> Any:
    result = msgspec.convert(value, kind, strict=False)
    if key := unknown_key(value, result):
        raise ValueError(f"{key} is not a setting that tank knows")
    # These raise on what a file can hold and a setting cannot: NaN, half a surrogate pair, 10**400.
    json.dumps(msgspec.to_builtins(result), allow_nan=False, ensure_ascii=False).encode()
    if isinstance(result, int):
        float(result)
    return result


def unknown_key(given: Any, built: Any) -> str | None:
    """Finds a key of `given` that the dataclass `built`, or one within it, lacks. msgspec ignores those."""
    if not dataclasses.is_dataclass(built):
        return None
    found = (unknown_key(given[key], vars(built)[key]) if key in vars(built) else key for key in given)
    return next(filter(None, found), None)
