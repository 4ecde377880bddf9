"""`manifest.json`: what a bundle holds and what it needs to run."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Literal

from ..machine.driver import Driver
from ..machine.drivers import driver_named
from ..machine.hardware import cpu_lacks
from .sampling import SamplingDefaults
from .signature import Signature
from .tower import Tower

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
    #: For packed scales, this lists the dtype, length and a typical value of each run of scales in a row.
    #: `--random-weights` uses them, so that a matrix of random codes keeps the magnitude of its input.
    typical: tuple[tuple[str, int, float], ...] = ()
    #: For a matrix's codes, this describes their format in words, for `tank inspect`.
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
    #: With a sliding window, its layers read only this many of the newest positions. 0 means no window.
    window: int = 0
    #: A page of the cache is cut into equal parts. This pool takes `parts` of them, padded by `spare_layers`.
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
    #: A stack of experts repeats those columns for each of them. Stacks come after all other linears.
    experts: int = 0
    #: The path that adapters give it, if the model is not of one of tank's own families.
    module: str = ""

    @property
    def end(self) -> int:
        return self.column + max(self.experts, 1) * (self.inputs + self.outputs)


@dataclass(frozen=True)
class LoraOrder:
    """Where the model's matrices are in another order than those that an adapter was trained on."""

    #: The size of a head if torchtune interleaves this model's q and k, and 0 if its order is unknown.
    torchtune_head_dim: int = 0
    #: Whether the rows of gate and up alternate in a checkpoint's stack of experts.
    gate_and_up_alternate: bool = False
    #: A delta net's key heads, value heads and value size, if its value heads are in GGUF's order.
    tiled_heads: tuple[int, int, int] | None = None
    #: A delta net's key heads, by which Qwen3-Next's checkpoints order the rows of fused linears.
    key_heads: int = 0


@dataclass(frozen=True)
class LanguageModel:
    """What the engine has to know about a language model."""

    architecture: str
    vocab_size: int
    heads: int
    max_seq_len: int
    eos_token_ids: tuple[int, ...]
    batch_sizes: tuple[int, ...]
    #: The pools are in the order of `tensors`, and those that share a tensor in their order within a page.
    pools: tuple[Pool, ...]
    lora_sites: dict[str, LoraSite]
    #: Sequences longer than this use other RoPE frequencies, so their keys must be recomputed. 0: never.
    rope_switch: int = 0
    #: This many layers read only the last `window` positions.
    windowed_layers: int = 0
    window: int = 0
    #: These count all weights, and those that one token uses. They are 0 if the bundle does not say.
    parameters: int = 0
    active_parameters: int = 0
    #: One token chooses this share of a layer's experts.
    chosen_share: float = 1.0
    #: These are the hidden size and the layer count. They are 0 if the VMFB gives no hidden states.
    width: int = 0
    layers: int = 0
    lora_order: LoraOrder = LoraOrder()
    #: Other hosts call the entry points as docs/export.md describes this version of them.
    interface_version: int = 1
    #: A model that reads pictures has this.
    tower: Tower | None = None

    @property
    def page_size(self) -> int:
        return self.pools[0].page_size

    @property
    def page_bytes(self) -> int:
        """The memory that one page id takes in all pools together."""
        return sum(pool.page_bytes for pool in self.pools)

    @property
    def paged_pools(self) -> list[Pool]:
        """The pools that grow with each token, which are all but the recurrent ones."""
        return [pool for pool in self.pools if pool.kind != "recurrent"]

    @property
    def recurrent(self) -> bool:
        return self.pools[-1].kind == "recurrent"

    @property
    def tensors(self) -> list[tuple[int, str]]:
        """The elements per page and the dtype of each cache tensor. All `paged_pools` share the first."""
        paged = self.paged_pools
        states = [(pool.page_elements, pool.dtype) for pool in self.pools[len(paged) :]]
        return [(sum(pool.page_elements for pool in paged), paged[0].dtype), *states]

    @property
    def part_windows(self) -> tuple[int, ...]:
        """The window of each part of a page. A page list names part `i` of page `p` as `p * parts + i`."""
        return tuple(pool.window for pool in self.paged_pools for _ in range(pool.parts))

    @property
    def cached_layers(self) -> list[int]:
        """The layers that keep keys and values."""
        return sorted(layer for pool in self.paged_pools for layer in pool.layers)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    @property
    def lora_widths(self) -> tuple[int, int]:
        """The two widths that the adapters tensor may have: without the columns of experts, and with them."""
        sites = self.lora_sites.values()
        return max(site.end for site in sites if not site.experts), max(site.end for site in sites)


@dataclass(frozen=True)
class Head:
    """A small model that drafts tokens from the residual streams of its target."""

    #: A head's vocabulary may be smaller than its target's.
    model: LanguageModel
    entry_points: tuple[str, ...]
    parameters: dict[str, Parameter]
    #: These parameters are shared with the target, so `head.irpa` does not hold them.
    borrowed: tuple[str, ...]
    #: The head reads the inputs of these layers of the target.
    taps: tuple[int, ...]
    #: The head was built for this vocabulary size, hidden size, layer count, page size and activation dtype.
    target: tuple[int, int, int, int, str]


@dataclass(frozen=True)
class Compiled:
    """How `model.vmfb` was built."""

    target: str
    #: This is the name of an IREE driver: "local-task", "cuda" or "hip".
    driver: str
    #: A tuned VMFB has tank's kernels, and with them a `.record` function for each entry point.
    tuned: bool
    cpu_architecture: str = ""
    #: The features are spelled as in Linux's /proc/cpuinfo.
    cpu_features: tuple[str, ...] = ()
    #: A driver older than this version of CUDA cannot load the kernels.
    cuda_version: tuple[int, int] | None = None
    #: A bundle's later targets have their names in those of their VMFBs.
    is_later: bool = False

    def file(self, vmfb: str) -> str:
        return vmfb.replace(".vmfb", f".{self.target}.vmfb") if self.is_later else vmfb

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

    #: The export chose its defaults for this target, and `tank compile` uses it unless it is given another.
    target: str
    entry_points: tuple[str, ...]
    parameters: dict[str, Parameter]
    #: These are the build options, with their defaults filled in.
    options: dict[str, str | int]
    #: This gives the version of each distribution that wrote the bundle.
    tools: dict[str, str]
    model: LanguageModel | None = None
    compiled: Compiled | None = None
    #: tank reads only the files that are listed here. A preset's bundle has no `params.irpa`.
    files: dict[str, FileSum] = field(default_factory=dict)
    #: Each matrix that tank rounded has a relative `weight_error` and, if calibrated, an `output_error`.
    quantization_errors: dict[str, dict[str, float]] = field(default_factory=dict)
    #: Each tensor in `params.irpa` has a checksum, so that `tank verify` can name one that was edited.
    parameter_checksums: dict[str, str] = field(default_factory=dict)
    #: A plain module's bundle has this in place of `model`.
    module: Signature | None = None
    #: This is the model's own draft head. In a bundle without `model`, it is a head for another bundle.
    head: Head | None = None
    #: `tank serve` and `tank chat` use these for the settings that a request leaves out.
    sampling: SamplingDefaults = field(default_factory=SamplingDefaults)
    #: This is the version of the file that was read. A manifest is always written in today's version.
    format_version: int = FORMAT_VERSION
    #: A bundle that was built with a list of targets has the first in `compiled`, and the others here.
    also_compiled: tuple[Compiled, ...] = ()
    #: `params.irpa` also has these, for `tower.vmfb`.
    tower_parameters: dict[str, Parameter] = field(default_factory=dict)

    @property
    def targets(self) -> tuple[str, ...]:
        """Those that it is compiled for, or else those that it was exported for."""
        programs = (self.compiled, *self.also_compiled) if self.compiled else ()
        return tuple(each.target for each in programs) or tuple(self.target.split(","))

    def on(self, device: Driver) -> Manifest:
        """The same bundle, with the program that suits this device as `compiled`, if it has one."""
        if not (self.compiled and self.also_compiled):
            return self
        programs = {each.target: each for each in (self.compiled, *self.also_compiled)}
        fitting = [name for name, p in programs.items() if not cpu_lacks(p.cpu_architecture, p.cpu_features)]
        chosen = programs.pop(device.target_among(fitting) or self.compiled.target)
        return replace(self, compiled=chosen, also_compiled=tuple(programs.values()))

    @property
    def as_target(self) -> tuple[int, int, int, int, str]:
        """The value that a draft head for this model must have as its `target`."""
        model = self.model
        assert model
        return model.vocab_size, model.width, model.layers, model.page_size, str(self.options["dtype"])

    @property
    def weight_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.parameters.values())

    @property
    def all_parameters(self) -> dict[str, Parameter]:
        """The model's and its tower's, which share one file."""
        return self.parameters | self.tower_parameters

    @property
    def tower_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.tower_parameters.values())
