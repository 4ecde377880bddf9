"""The few ops that models are made of. Each has one meaning, given by its reference in plain torch."""

from .attention import Attention, RopeTable
from .base import OPS, Op
from .batching import DecodeRows, PrefillRows, TakeRows
from .delta_net import DeltaNet
from .dense_attention import DenseAttention
from .embedding import Embedding
from .experts import Experts, Routing
from .linear import MOST_MATRICES, AddNorm, Join, Linear, LoraDelta, Norm
from .rows import AddGated, GateInput, NormQk, SoftCap
from .sampling import Constrain, Sample, Score

__all__ = [
    "MOST_MATRICES",
    "OPS",
    "AddGated",
    "AddNorm",
    "Attention",
    "Constrain",
    "DecodeRows",
    "DeltaNet",
    "DenseAttention",
    "Embedding",
    "Experts",
    "GateInput",
    "Join",
    "Linear",
    "LoraDelta",
    "Norm",
    "NormQk",
    "Op",
    "PrefillRows",
    "RopeTable",
    "Routing",
    "Sample",
    "Score",
    "SoftCap",
    "TakeRows",
]
