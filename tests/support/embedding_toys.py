"""Toy encoders and pooling settings, saved as sentence-transformers saves them."""

import json

import torch
import transformers
from tokenizers import processors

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


#: By model type, what a toy needs besides the shared shape.
ENCODERS = {
    "bert": {},
    "xlm-roberta": {"pad_token_id": 0, "type_vocab_size": 1, "hidden_act": "gelu_new"},
    "mpnet": {},
    "modernbert": {
        **{"local_attention": 8, "global_attn_every_n_layers": 2, "classifier_pooling": "mean"},
        **{f"{role}_token_id": 0 for role in ("pad", "bos", "eos", "cls", "sep")},
    },
    "distilbert": {"hidden_dim": 64, "num_hidden_layers": 1},
}


def write_encoder(folder, model_type, kind=transformers.AutoModel, **settings):
    """Its tokenizer writes a pair as BERT's does, with two segments."""
    shape = {"hidden_size": 96, "intermediate_size": 64, "num_attention_heads": 3, "num_hidden_layers": 2}
    shape |= {"vocab_size": 320, "max_position_embeddings": 200, "num_labels": 1}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **shape | ENCODERS[model_type] | settings)
    model = kind.from_config(config)
    for name, parameter in model.named_parameters():
        parameter.data = 0.2 * torch.randn_like(parameter) + name.lower().endswith("norm.weight")
    model.save_pretrained(folder)
    write_tokenizer(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, config=transformers.PretrainedConfig())
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", pair="<s> $A </s> $B:1 </s>:1", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    (folder / "chat_template.jinja").unlink()
    tokenizer.model_max_length, tokenizer.chat_template = 180, None
    tokenizer.save_pretrained(folder)
    return model.eval(), tokenizer
