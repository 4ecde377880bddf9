"""transformers' own code as the definition of a model that tank has no family for.

| file | does |
|---|---|
| `modeling.py` | builds the model without weights |
| `recording.py`, `stand_ins.py` | trace it, with tank's attention and experts in place of its own |
| `fusing.py`, `rotation.py` | find linears, norms and RoPE in the trace |
| `sections.py`, `naming.py` | turn that into a config |
| `weights.py` | finds its tensors in the checkpoint |
| `comparing.py` | refuses a model whose results are not transformers' |
"""

from __future__ import annotations

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ...families import Family
from ...model.checkpoint import Checkpoint
from ..source import Source
from .comparing import compare
from .modeling import empty_model, refusing
from .sections import trace_model
from .weights import TracedFamily, family_of, under_module_names


def has_model(model_type: str) -> bool:
    return model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def traced_family(source: Source) -> Family:
    """Needs only config.json, and the checkpoint's code if that is trusted."""
    model = empty_model(source)
    with refusing(source, model):
        return family_of(trace_model(model))


def check_equal(source: Source, family: Family, checkpoint: Checkpoint) -> None:
    assert isinstance(family, TracedFamily)
    with refusing(source, family.traced.model):
        compare(family.traced, checkpoint, under_module_names(family.traced, source.tensors()))
