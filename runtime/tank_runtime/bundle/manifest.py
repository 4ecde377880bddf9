"""`manifest.json`: what a bundle holds and what it needs to run."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Literal

from ..machine.driver import Driver
from ..machine.drivers import driver_named
from .sampling import SamplingDefaults
from .signature import Signature

FORMAT_VERSION = 3

ITEM_BYTES = {"f32": 4, "bf16": 2, "f16": 2, "fp8_fn": 1, "fp8_fnuz": 1, "u8": 1, "i32": 4, "i64": 8}


@dataclass(frozen=True)
class Seeding:
    """How to draw a parameter that stands in for trained weights."""

    #: "normal" is around 0, and "uniform" within a quarter of `size`. "bits" are random bytes, "indices"
    #: count up to `size` again and again, and "scales" are the parameter's `typical` runs times `size`.
    kind: Literal["normal", "uniform", "constant", "bits", "indices", "scales"]
    size: float = 1.0


@dataclass(frozen=True)
class Parameter:
    """One parameter global of the program."""

    shape: tuple[int, ...]
    dtype: str
    #: For seeded weights, if it packs a matrix's scales: the dtype, length and value of each run in a row.
    #: With these and random codes, the matrix keeps the size of its input.
    typical: tuple[tuple[str, int, float], ...] = ()
    #: Of a matrix's codes, in words.
    format: str = ""
    #: A plain module's parameters have none. A draft head that borrows a parameter may differ in it.
    seeding: Seeding | None = field(default=None, compare=False)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


@dataclass(frozen=True)
class Pool:
    """The state that some layers keep between steps.

    A page of keys and values is `[layers, 2, kv_heads, page_size, head_dim]`, and one of latents lacks the 2.
    A recurrent one is `[layers, state_elements]`, as the last token that was computed in it left them.
    """

    name: str
    kind: Literal["paged_kv", "latent", "recurrent"]
    dtype: str
    page_size: int
    layers: tuple[int, ...]
    kv_heads: int
    head_dim: int
    state_elements: int = 0
    #: If not 0, nothing is read but so many positions, the newest included.
    window: int = 0
    #: Its page is this many of the equal parts of a page of the cache, and may end in room for more layers.
    parts: int = 1
    spare_layers: int = 0

    @property
    def page_elements(self) -> int:
        if self.kind == "recurrent":
            return len(self.layers) * self.state_elements
        vectors = self.kv_heads * (1 if self.kind == "latent" else 2)
        return (len(self.layers) + self.spare_layers) * vectors * self.page_size * self.head_dim

    @property
    def page_bytes(self) -> int:
        return self.page_elements * ITEM_BYTES[self.dtype]


@dataclass(frozen=True)
class LoraSite:
    """Where one linear's adapter sits on the last axis of `adapters[slot, rank, width]`.

    `inputs` columns of A start at `column`; `outputs` columns of B, transposed and scaled, follow.
    """

    column: int
    inputs: int
    outputs: int


@dataclass(frozen=True)
class LanguageModel:
    """What the engine has to know about a language model."""

    architecture: str
    vocab_size: int
    heads: int
    max_seq_len: int
    eos_token_ids: tuple[int, ...]
    batch_sizes: tuple[int, ...]
    #: In the order of `tensors`, and within a page.
    pools: tuple[Pool, ...]
    lora_sites: dict[str, LoraSite]
    #: Sequences longer than this use other RoPE frequencies, so their keys must be recomputed. 0: never.
    rope_switch: int = 0
    #: This many layers read only the last `window` positions.
    windowed_layers: int = 0
    window: int = 0
    #: All weights, and those that one token uses. 0 in a bundle of format version 1.
    parameters: int = 0
    active_parameters: int = 0
    #: The share of a layer's experts that one token chooses.
    chosen_share: float = 1.0
    #: Of the residual stream. 0 in a bundle of format version 1.
    width: int = 0
    layers: int = 0

    @property
    def page_size(self) -> int:
        return self.pools[0].page_size

    @property
    def page_bytes(self) -> int:
        """What one page id takes, over all pools."""
        return sum(pool.page_bytes for pool in self.pools)

    @property
    def paged_pools(self) -> list[Pool]:
        """Those that grow with each token."""
        return [pool for pool in self.pools if pool.kind != "recurrent"]

    @property
    def recurrent(self) -> bool:
        return self.pools[-1].kind == "recurrent"

    @property
    def tensors(self) -> list[tuple[int, str]]:
        """The elements of a page and the dtype, of each that entry points take. `paged_pools` share one."""
        paged = self.paged_pools
        states = [(pool.page_elements, pool.dtype) for pool in self.pools[len(paged) :]]
        return [(sum(pool.page_elements for pool in paged), paged[0].dtype), *states]

    @property
    def part_windows(self) -> tuple[int, ...]:
        """The window of each part of a page. A page list names part `i` of page `p` as `p * parts + i`."""
        return tuple(pool.window for pool in self.paged_pools for _ in range(pool.parts))

    @property
    def cached_layers(self) -> list[int]:
        """Those that keep keys and values."""
        return sorted(layer for pool in self.paged_pools for layer in pool.layers)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    @property
    def lora_width(self) -> int:
        return max(site.column + site.inputs + site.outputs for site in self.lora_sites.values())


@dataclass(frozen=True)
class Head:
    """A small model that drafts tokens from the residual streams of its target."""

    #: Its `vocab_size` is its own, which may be smaller.
    model: LanguageModel
    entry_points: tuple[str, ...]
    parameters: dict[str, Parameter]
    #: Those of them that are the target's, and not in `head.irpa`.
    borrowed: tuple[str, ...]
    #: The layers whose inputs it reads.
    taps: tuple[int, ...]
    #: What it was built for: the target's vocabulary, width, layers and page size, and the streams' dtype.
    target: tuple[int, int, int, int, str]


@dataclass(frozen=True)
class Compiled:
    """How `model.vmfb` was built."""

    target: str
    #: The IREE driver: "local-task", "cuda" or "hip".
    driver: str
    #: Whether the VMFB has our kernels, and with them a `.record` function for each entry point.
    tuned: bool
    cpu_architecture: str = ""
    #: As /proc/cpuinfo spells them.
    cpu_features: tuple[str, ...] = ()
    #: The oldest CUDA whose driver loads the kernels.
    cuda_version: tuple[int, int] | None = None

    @property
    def runs_on(self) -> Driver:
        return driver_named(self.driver)


@dataclass(frozen=True)
class FileSum:
    size: int
    checksum: str


@dataclass(frozen=True)
class Manifest:
    """The index of a bundle."""

    #: The target that the export chose its defaults for, and that `tank compile` uses unless told another.
    target: str
    entry_points: tuple[str, ...]
    parameters: dict[str, Parameter]
    #: The build options, with defaults filled in.
    options: dict[str, str | int]
    #: Distribution name to version, for the tools that wrote the bundle.
    tools: dict[str, str]
    model: LanguageModel | None = None
    compiled: Compiled | None = None
    #: Every other file of the bundle. A preset's bundle has no `params.irpa`.
    files: dict[str, FileSum] = field(default_factory=dict)
    #: For each matrix that tank rounded: its relative `weight_error` and, if calibrated, `output_error`.
    quantization_errors: dict[str, dict[str, float]] = field(default_factory=dict)
    #: Of each tensor in `params.irpa`, so that `tank verify` can name one that was edited.
    parameter_checksums: dict[str, str] = field(default_factory=dict)
    #: For a plain module, in place of `model`.
    module: Signature | None = None
    #: The model's own, or in place of `model` one for another bundle.
    head: Head | None = None
    #: What `tank serve` and `tank chat` use for the settings that a request leaves out.
    sampling: SamplingDefaults = field(default_factory=SamplingDefaults)
    #: Of the file that it was read from. It is always written in the present one.
    format_version: int = FORMAT_VERSION

    @property
    def as_target(self) -> tuple[int, int, int, int, str]:
        """What a head has to be built for."""
        model = self.model
        assert model
        return model.vocab_size, model.width, model.layers, model.page_size, str(self.options["dtype"])

    @property
    def weight_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.parameters.values())
