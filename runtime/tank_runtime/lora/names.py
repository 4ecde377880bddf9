"""The names that PEFT and torchtune give to modules, and the linears of a bundle that they stand for."""

from __future__ import annotations

import re
from collections.abc import Container
from typing import NamedTuple

#: Only pictures and sound pass through these modules, so adapting them has no effect on text.
TOWERS = re.compile(
    r"\b(vision_tower|visual|audio_tower|multi_modal_projector|embed_vision|embed_audio|mm_projector)\b"
)
GATE_UP_STACKS, DOWN_STACK = ("ffn_gate_exps", "ffn_up_exps"), "ffn_down_exps"

_MLP = {"gate_proj": "ffn_gate", "up_proj": "ffn_up", "down_proj": "ffn_down"}
_NUMBERED_MLP = {"w1": "ffn_gate", "w3": "ffn_up", "w2": "ffn_down"}
_ROUTERS = ["mlp.gate", "mlp.router", "router.proj", "mixer.gate", "feed_forward.gate"]
_ROUTERS += ["block_sparse_moe.gate", "block_sparse_moe.router", "block_sparse_moe.router.layer"]
#: Maps each module of a block to our linears. A fused module has several, in the order of its outputs.
#: Where there is a choice, which `|` marks, the first that the model has is meant.
_IN_BLOCK = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.qkv_proj": "attn_q attn_k attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_b_proj": "attn_kv_b",
    "self_attn.indexer.wq_b": "indexer.attn_q_b",
    "self_attn.indexer.wk": "indexer.attn_k",
    "self_attn.indexer.weights_proj": "indexer.proj",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.out_proj": "ssm_out",
    "linear_attn.in_proj_qkvz": "attn_qkv attn_gate",
    "linear_attn.in_proj_ba": "ssm_beta ssm_alpha",
    "self_attn.out_proj": "attn_output",
    **{f"{mixer}.{part}_proj": f"ssm_{part}" for mixer in ("mamba", "mixer") for part in ("in", "out")},
    **{f"conv.{part}_proj": f"shortconv.{part}_proj" for part in ("in", "out")},
    **{f"feed_forward.{theirs}": ours for theirs, ours in _NUMBERED_MLP.items()},
    **{f"mixer.{part[0]}_proj": f"attn_{part}" for part in ("q", "k", "v", "output")},
    **{f"mixer.{theirs}": ours for theirs, ours in _MLP.items()},
    **{f"mixer.shared_experts.{theirs}": f"{ours}_shexp" for theirs, ours in _MLP.items()},
    "mixer.fc1_latent_proj": "ffn_latent_down",
    "mixer.fc2_latent_proj": "ffn_latent_up",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "mlp.gate_up_proj": "ffn_gate ffn_up",
    **{f"mlp.{theirs}": ours for theirs, ours in _MLP.items()},
    **{f"mlp.shared_expert.{theirs}": f"{ours}_shexp" for theirs, ours in _MLP.items()},
    **{f"mlp.shared_experts.{theirs}": f"{ours}_shexp" for theirs, ours in _MLP.items()},
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "shared_mlp.input_linear": "ffn_gate_shexp ffn_up_shexp | ffn_gate ffn_up",
    "shared_mlp.output_linear": "ffn_down_shexp | ffn_down",
    **dict.fromkeys(_ROUTERS, "ffn_gate_inp"),
    # The rest are torchtune's.
    "attn.q_proj": "attn_q",
    "attn.k_proj": "attn_k",
    "attn.v_proj": "attn_v",
    "attn.output_proj": "attn_output",
    **{f"mlp.{theirs}": ours for theirs, ours in _NUMBERED_MLP.items()},
}
_OUTSIDE_BLOCKS = {"lm_head": "output", "output": "output", "per_layer_model_projection": "token_embd_proj"}
_PATH = re.compile(r"(?:(?:model|language_model|backbone)\.)*(?:layers\.([0-9]{1,9})\.)?(.*)", re.DOTALL)
_EXPERTS = r"(?:mlp\.|block_sparse_moe\.|mixer\.|feed_forward\.)?experts"
_ONE_EXPERT = re.compile(rf"{_EXPERTS}\.([0-9]{{1,9}})\.({'|'.join(_MLP | _NUMBERED_MLP)})")
#: PEFT wraps the module once for each of its two parameters, and the names do not say which is which.
_ALL_EXPERTS = re.compile(rf"{_EXPERTS}(\.base_layer)?")


class Module(NamedTuple):
    """A module's path, without the prefixes that wrappers add."""

    #: As in "blk.3.". It is empty outside the blocks.
    block: str
    name: str

    @staticmethod
    def parse(path: str) -> Module:
        match = _PATH.fullmatch(path)
        assert match, "The pattern matches any text."
        return Module(f"blk.{match[1]}." if match[1] else "", match[2])

    @property
    def holds_all_experts(self) -> bool:
        return _ALL_EXPERTS.fullmatch(self.name) is not None

    @property
    def expert(self) -> int | None:
        """The number of the one expert that it belongs to, if any."""
        match = _ONE_EXPERT.fullmatch(self.name)
        return int(match[1]) if match else None

    @property
    def is_torchtune_q_or_k(self) -> bool:
        return self.name in ("attn.q_proj", "attn.k_proj")

    @property
    def is_by_key_head(self) -> bool:
        """Whether its rows come key head by key head, as in Qwen3-Next."""
        return self.name in ("linear_attn.in_proj_qkvz", "linear_attn.in_proj_ba")

    def is_unused(self, linears: Container[str]) -> bool:
        """Whether it makes keys or values in a layer that reads another's cache, and so never runs."""
        has_queries = self.block + "attn_q" in linears
        has_keys = self.block + "attn_k" in linears or self.block + "attn_kv_a_mqa" in linears
        return self.name in ("self_attn.k_proj", "self_attn.v_proj") and has_queries and not has_keys

    def linears(self, known: Container[str]) -> list[str]:
        """Returns the linears among `known` that it stands for, or none."""
        if match := _ONE_EXPERT.fullmatch(self.name):
            choices = (_MLP | _NUMBERED_MLP)[match[2]] + "_exps"
        else:
            choices = (_IN_BLOCK if self.block else _OUTSIDE_BLOCKS).get(self.name, "")
        for choice in choices.split("|"):
            names = [self.block + name for name in choice.split()]
            if all(name in known for name in names):
                return names
        return []
