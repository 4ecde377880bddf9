"""What families build their blocks from. A new kind of layer is one file here."""

from .attention import Attention
from .base import Layer, Step
from .context import ModelContext, Numerics, Observer
from .delta_net import DeltaNet
from .embedding import Embedding
from .experts import Experts
from .latent_attention import LatentAttention
from .mamba2 import Mamba2
from .mlp import GatedMlp
from .network import Block, Network, Residual
from .norms import RmsNorm
from .projection import Matrix, Projection
from .short_conv import ShortConv

__all__ = [
    "Attention", "Block", "DeltaNet", "Embedding", "Experts", "GatedMlp", "LatentAttention", "Layer",
    "Mamba2", "Matrix", "ModelContext", "Network", "Numerics", "Observer", "Projection", "Residual",
    "RmsNorm", "ShortConv", "Step",
]  # fmt: skip
