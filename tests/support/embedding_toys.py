"""Toy encoders and pooling settings, saved as sentence-transformers saves them."""

import json

import torch
import transformers

from support.toys import write_tokenizer

TEXTS = [
    "Hello World",
    "",
    "a",
    "The quick brown fox jumps over the lazy dog. " * 40,
    "Caf\u00e9 \u4f60\u597d?",
]
PROMPTS = {"query": "Ask: ", "document": ""}


def write_modules(folder, flag="mean_tokens", names=("Transformer", "Pooling", "Normalize"), **own):
    """As sentence-transformers 2 to 5 save them."""
    modules = [
        {
            "idx": i,
            "name": str(i),
            "path": f"{i}_{name}" * bool(i),
            "type": f"sentence_transformers.models.{name}",
        }
        for i, name in enumerate(names)
    ]
    files = {
        "modules.json": modules,
        "1_Pooling/config.json": {"word_embedding_dimension": 96, f"pooling_mode_{flag}": True} | own,
        "sentence_bert_config.json": {"max_seq_length": 24, "do_lower_case": True},
        "config_sentence_transformers.json": {"prompts": PROMPTS, "default_prompt_name": "query"},
    }
    for name, values in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(values))
    return folder


def write_bert(folder):
    shape = {"hidden_size": 96, "intermediate_size": 64, "num_attention_heads": 3, "num_hidden_layers": 1}
    config = transformers.BertConfig(vocab_size=320, max_position_embeddings=40, **shape)
    torch.manual_seed(0)
    model = transformers.BertModel(config)
    for name, parameter in model.named_parameters():
        parameter.data = 0.2 * torch.randn_like(parameter) + name.endswith("Norm.weight")
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return write_modules(folder)
