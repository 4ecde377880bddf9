"""Finds the mmproj file that belongs to a GGUF model, from names alone. Importing this must stay quick."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

_MMPROJ = re.compile(r"(^|[-_.])mmproj", re.IGNORECASE)
#: These words say how a file is stored or split, and not which model it holds.
_STORAGE = re.compile(
    r"(?<![a-z0-9])(mmproj|gguf|model|ud|b?fp?(16|32)|[it]?q[0-9](_[a-z0-9]+)*|mxfp4(_moe)?|[0-9]{5}-of-[0-9]{5})"
    r"(?![a-z0-9])"
)
#: The first of these that a name has is taken, as the published weights have 16 bits.
_PREFERRED = ("bf16", "f16", "f32", "")


def is_mmproj(name: str) -> bool:
    return name.lower().endswith(".gguf") and bool(_MMPROJ.search(name.rpartition("/")[2]))


def matching(model: str, names: Iterable[str]) -> str | None:
    """Returns the one among `names` that has the model's name.

    Failing that, one without a name will do if there are no other models. Another model's tower may fit the
    shapes and give nonsense, so no other is taken.
    """
    files = [name for name in names if name.lower().endswith(".gguf")]
    own, towers = _model_name(model), sorted(filter(is_mmproj, files))
    alone = all(_model_name(name) in (own, "imatrix", f"mtp{own}") for name in files if name not in towers)
    found = [name for name in towers if _model_name(name) == own]
    found = found or [name for name in towers if alone and not _model_name(name)]
    return next((name for kind in _PREFERRED for name in found if kind in name.lower()), None)


def beside(model: Path) -> list[str]:
    """The GGUF files in the model's folder, relative to that.

    A repository on the hub may have a folder for each type of a large model, and the towers above them.
    """
    pattern, is_in_repository = (
        "*.[gG][gG][uU][fF]",
        model.absolute().parent.parent.parent.name == "snapshots",
    )
    above = [f"../{path.name}" for path in model.absolute().parent.parent.glob(pattern) if is_in_repository]
    return [*(path.name for path in model.parent.glob(pattern)), *above]


def _model_name(file: str) -> str:
    return re.sub(r"[^a-z0-9]", "", _STORAGE.sub("", file.rpartition("/")[2].lower()))
