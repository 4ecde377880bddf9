"""An encoder that transformers' own code defines, as a plain torch module on padded texts."""

from __future__ import annotations

from typing import Any

import torch
import transformers
from torch import Tensor

from tank_runtime.errors import SourceError

from ...tensors import DTYPES
from ..source import Source


class TransformersEncoder(torch.nn.Module):
    """Gives a vector for each text, or the score of its own classifier."""

    def __init__(self, source: Source, classifies: bool, dtype: str) -> None:
        super().__init__()
        source.tensors()  # This refuses pickles and damaged files in tank's own words.
        kind: Any = transformers.AutoModelForSequenceClassification if classifies else transformers.AutoModel
        try:
            model, report = kind.from_pretrained(
                source.path, dtype=DTYPES[dtype], local_files_only=True, trust_remote_code=False,
                use_safetensors=True, output_loading_info=True,
            )  # fmt: skip
        except Exception as error:  # transformers raises all kinds.
            raise SourceError(f"transformers cannot load {source}: {error!s:.300}") from None
        # transformers gives random values to what is missing. An embedding does not use BERT's pooler.
        if missing := sorted(n for n in report["missing_keys"] if classifies or not n.startswith("pooler.")):
            raise SourceError(f"{source} lacks {missing[0]}. Check that its config belongs to its weights.")
        self.model, config = model.eval().requires_grad_(False), model.config
        config.use_cache = False
        self.vocab_size, self.width = config.vocab_size, 1 if classifies else config.hidden_size
        # RoBERTa and its kin count positions from their padding id plus one.
        table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
        padding_id = getattr(table, "padding_idx", None)
        self.max_seq_len = config.max_position_embeddings - (0 if padding_id is None else padding_id + 1)
        #: The names of the arguments that it needs.
        self.inputs = ["ids", "mask", *["shares"] * (not classifies)]
        if getattr(config, "type_vocab_size", 0) > 1:
            self.inputs.append("segments")

    def forward(
        self, ids: Tensor, mask: Tensor, shares: Tensor | None = None, segments: Tensor | None = None
    ) -> Tensor:
        more = {} if segments is None else {"token_type_ids": segments}
        output = self.model(input_ids=ids, attention_mask=mask, **more)
        if shares is None:
            return output.logits.float()
        return (output.last_hidden_state.float() * shares[:, :, None]).sum(1)
