"""A SOURCE that was found on this machine. A build makes one and hands it to everything that reads it.

Importing this must stay quick, because a hit in the build cache needs it.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tank_runtime.bundle.file_names import BUNDLE_FILES, MORE_TEMPLATES, TIKTOKEN
from tank_runtime.bundle.folder import change_stamp, holds_bundle
from tank_runtime.bundle.pooling import MODULES, module_files
from tank_runtime.errors import SourceError
from tank_runtime.files.gguf_header import gguf_parts

from ..fields import Fields
from . import mmproj_files

if TYPE_CHECKING:
    from ..tensors import LazyTensor

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
#: The authors of EAGLE-3 publish their heads as this file.
PICKLED_WEIGHTS = "pytorch_model.bin"
_ENCODERS = (
    *("bert", "camembert", "modernbert", "mpnet", "roberta", "xlm-roberta"),
    *("albert", "deberta-v2", "distilbert", "electra"),
)
_SETTINGS = ("*.json", "*.jinja", TIKTOKEN, f"{MORE_TEMPLATES}/*.jinja")


class Code(NamedTuple):
    """What defines the model: whose code may, and whether it has a tower and from which file."""

    model_impl: str = "auto"
    trusted: bool = False
    text_only: bool = False
    mmproj: str | None = None

    @staticmethod
    def of(options: Mapping[str, Any]) -> Code:
        # Only tank's own engine could use a tower, and --entry-points is for other hosts.
        text_only = bool(options.get("text_only") or options.get("entry_points"))
        trusted = options.get("trust_remote_code", False)
        return Code(options.get("model_impl", "auto"), trusted, text_only, options.get("mmproj"))


class Source:
    """Reads a checkpoint's config and its shards' headers at most once, and notices when its files change."""

    def __init__(self, path: Path, name: str | None = None, code: Code | None = None) -> None:
        #: `name` is what the user typed, which is how messages call the source.
        self.path, self.name, self.code = path, name or str(path), code or Code()
        #: Whether a model that is traced from transformers is also compared with it, which reads all weights.
        self.is_compared = True
        #: A trace takes seconds, and several readers ask for it.
        self.traced_family: Any = None
        self.is_bundle = holds_bundle(path)
        self.is_checkpoint_folder = path.is_dir() and not self.is_bundle
        self._stamps: dict[Path, tuple[int, ...]] = {}

    def __str__(self) -> str:
        return self.name

    @functools.cached_property
    def config(self) -> Fields:
        if not (self.path / CONFIG).exists():
            raise SourceError(f"{self.path} has no {CONFIG}, so it is not a checkpoint folder.")
        return Fields.from_file(self.path / CONFIG)

    @property
    def is_encoder(self) -> bool:
        if not self._has_config or self.config.get("is_decoder", bool, False):
            return False
        # EmbeddingGemma is a language model's code with this setting.
        sees_ahead = self.config.values.get("use_bidirectional_attention") is True
        return self.config.values.get("model_type") in _ENCODERS or (
            sees_ahead and (self.path / MODULES).exists()
        )

    @property
    def is_draft_head(self) -> bool:
        return self._has_config and any(
            k in self.config for k in ("speculators_model_type", "draft_vocab_size")
        )

    @functools.cached_property
    def shards(self) -> list[str]:
        """The names of the safetensors files. As in transformers, a single file comes before an index."""
        if os.path.lexists(self.path / WEIGHTS):
            return [WEIGHTS]
        if not os.path.lexists(self.path / INDEX):
            return sorted(path.name for path in self.path.glob("*.safetensors"))
        index = Fields.from_file(self.path / INDEX).table("weight_map")
        shards = sorted({index.get(name, str) for name in index.values})
        for shard in shards:
            if Path(shard).name != shard or "\\" in shard or "\0" in shard:
                raise SourceError(
                    f"{self.path / INDEX} names the shard {shard!r}, which is outside its folder."
                )
        return shards

    @functools.cached_property
    def mmproj(self) -> Path | None:
        """The file that has the tower of a GGUF model."""
        if self.code.mmproj:
            return Path(self.code.mmproj)
        if self.code.text_only or self.path.suffix.lower() != ".gguf":
            return None
        name = mmproj_files.matching(self.path.name, mmproj_files.beside(self.path))
        return self.path.parent / name if name else None

    def tensors(self) -> dict[str, LazyTensor]:
        """Returns the tensors of all shards, in a dict that the caller may change."""
        return dict(self._tensors)

    def files(self) -> list[Path]:
        """Lists every file that a build may read from the source."""
        if self.is_bundle:
            return sorted(path for name in BUNDLE_FILES if (path := self.path / name).is_file())
        if not self.is_checkpoint_folder:
            return gguf_parts(self.path) + ([self.mmproj] if self.mmproj and not self.code.mmproj else [])
        files = [path for pattern in _SETTINGS for path in self.path.glob(pattern)]
        files += self.path.glob("*.py") if self.code.trusted else ()
        if (self.path / MODULES).exists():
            files += [self.path / name for name in module_files(self.path)]
        files += [self.path / name for name in self.shards or [PICKLED_WEIGHTS]]
        return sorted(filter(Path.is_file, files))

    def watch(self, other_inputs: Iterable[Path] = ()) -> None:
        """Notes the state of the source's files and of `other_inputs`, unless an earlier call has."""
        if not self._stamps:
            self._stamps = {path: change_stamp(path) for path in (*self.files(), *other_inputs)}

    @property
    def inputs(self) -> list[Path]:
        """The files that are watched."""
        return list(self._stamps)

    def check_unchanged(self, look_for_new_files: bool = True) -> None:
        """Raises if a watched file was written or replaced, even if it has been put back since."""
        paths = [*self._stamps, *self.files()] if look_for_new_files else self._stamps
        for path in paths:
            if change_stamp(path) != self._stamps.get(path):
                raise SourceError(f"{path} changed while tank was reading it. Try again.")

    @property
    def _has_config(self) -> bool:
        return self.is_checkpoint_folder and (self.path / CONFIG).exists()

    @functools.cached_property
    def _tensors(self) -> dict[str, LazyTensor]:
        from ..containers import safetensors

        if not self.shards:
            raise SourceError(
                f"{self.path} has no safetensors weights. tank does not load pickle files (.bin, .pt, .pth); "
                "save the model again with transformers."
            )
        tensors: dict[str, LazyTensor] = {}
        for shard in self.shards:
            more = safetensors.read(self.path / shard)
            if repeated := tensors.keys() & more.keys():
                raise SourceError(f"{self.path / shard} repeats the tensor {min(repeated)} of another file.")
            tensors |= more
        return tensors
