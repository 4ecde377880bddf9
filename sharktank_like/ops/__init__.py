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
from .linear import MOST_MATRICES, AddNorm, Join, Linear, LoraDelta, Norm
from .lora import AdaptedExperts, AdaptedLatentAttention
from .plain_torch import PlainTorch
from .rows import AddGated, GateInput, NormQk, SoftCap
from .sampling import Constrain, Sample, Score, Trim
from .speculation import Accept

#: The ops that attend to a paged cache.
PagedAttention = Attention | LatentAttention

__all__ = [
    "MOST_MATRICES",
    "OPS",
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
    "Linear",
    "LoraDelta",
    "Norm",
    "NormQk",
    "Op",
    "PagedAttention",
    "PlainTorch",
    "PrefillRows",
    "Qkv",
    "RopeTable",
    "Routing",
    "Sample",
    "Score",
    "SoftCap",
    "Softmax",
    "TakeRows",
    "Trim",
]
