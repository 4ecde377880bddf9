"""A toy model whose context has room for an agent's prompt."""

from __future__ import annotations

from pathlib import Path

import tokenizers
import transformers
from tokenizers import decoders, models, pre_tokenizers, trainers

import tank_export
from benchmarks.agents.syntaxes import TAGS, Syntax

_VOCABULARY, _CONTEXT = 4000, 65536


def build_toy(folder: Path, syntax: Syntax, template: str) -> Path:
    """Returns its bundle. The vocabulary is learned from the manual, so that prompts have a usual length."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=_VOCABULARY, initial_alphabet=alphabet, show_progress=False)
    backend.train(sorted(map(str, (Path(__file__).parents[2] / "docs").glob("*.md"))), trainer)
    backend.add_special_tokens(syntax.special_tokens)
    backend.add_tokens(TAGS)
    eos = syntax.special_tokens[-1]
    config = transformers.LlamaConfig(
        vocab_size=backend.get_vocab_size(),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=1,
        max_position_embeddings=_CONTEXT,
        bos_token_id=None,
        eos_token_id=backend.token_to_id(eos),
    )
    checkpoint = folder / "checkpoint"
    transformers.utils.logging.disable_progress_bar()
    transformers.LlamaForCausalLM(config).save_pretrained(checkpoint)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=eos, chat_template=template
    )
    tokenizer.save_pretrained(checkpoint)
    return tank_export.build(checkpoint, folder / "bundle", target="cpu", max_seq_len=_CONTEXT)
