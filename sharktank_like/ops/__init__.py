"""The few ops that models are made of. Each has one meaning, given by its reference in plain torch."""

from .attention import Attention, KvCache, Qkv, RopeTable, Softmax
from .base import OPS, Op
from .batching import DecodeRows, Feed, PrefillRows, TakeRows
from .delta_net import DeltaNet
from .dense_attention import DenseAttention
from .embedding import Embedding
from .experts import Experts, Routing
from .indexer import Indexer
from .latent_attention import LatentAttention
from .linear import MOST_MATRICES, RELU2, AddNorm, Join, Linear, LoraDelta, Norm
from .lora import AdaptedExperts, AdaptedLatentAttention
from .mamba2 import Mamba2
from .pictures import PutFeatures
from .plain_torch import PlainTorch
from .rows import AddGated, GateInput, LayerNorm, NormQk, SoftCap
from .sampling import Constrain, Sample, Score, Trim
from .short_conv import ShortConv
from .speculation import Accept
from .taken_attention import TakenAttention
from .text_attention import TextAttention

#: The ops that attend to a paged cache.
PagedAttention = Attention | LatentAttention
#: The ops that keep a state of a fixed size.
Recurrence = DeltaNet | Mamba2 | ShortConv

__all__ = [
    "MOST_MATRICES",
    "OPS",
    "RELU2",
    "Accept",
    "AdaptedExperts",
    "AdaptedLatentAttention",
    "AddGated",
    "AddNorm",
    "Attention",
    "Constrain",
    "DecodeRows",
    "DeltaNet",
    "DenseAttention",
    "Embedding",
    "Experts",
    "Feed",
    "GateInput",
    "Indexer",
    "Join",
    "KvCache",
    "LatentAttention",
    "LayerNorm",
    "Linear",
    "LoraDelta",
    "Mamba2",
    "Norm",
    "NormQk",
    "Op",
    "PagedAttention",
    "PlainTorch",
    "PrefillRows",
    "PutFeatures",
    "Qkv",
    "Recurrence",
    "RopeTable",
    "Routing",
    "Sample",
    "Score",
    "ShortConv",
    "SoftCap",
    "Softmax",
    "TakeRows",
    "TakenAttention",
    "TextAttention",
    "Trim",
]
