"""Toy checkpoints that expose layout mistakes: unequal head counts, and attention far from uniform."""

import json
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

SHAPE = {
    "vocab_size": 320,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "tie_word_embeddings": False,
}
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ message['role'] }}: {{ message['content'] }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_CORPUS = (
    "The quick brown fox jumps over the lazy dog. Hello world, what is the capital of France? "
    "A user asks and the assistant answers; the system listens, then writes another short story."
)


BOS, EOS = 1, 2


def write_toy(folder, **config_overrides):
    """Saves a seeded Llama and its tokenizer as a Hugging Face folder, and returns the transformers model.

    `seed`, `dtype` (of the saved weights) and `max_shard_size` are taken out of the overrides. The model
    that is returned is in f32 and holds exactly the saved values.
    """
    generator = torch.Generator().manual_seed(config_overrides.pop("seed", 0))
    dtype = config_overrides.pop("dtype", torch.float32)
    max_shard_size = config_overrides.pop("max_shard_size", "1GB")
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE | config_overrides)).eval()
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if "norm" in name:
            values = 1 + 0.2 * noise
        elif name.endswith("bias"):
            values = 0.2 * noise
        else:
            gain = 1.5 if "q_proj" in name or "k_proj" in name else 2.0 if "lm_head" in name else 1.0
            values = noise * (0.3 if "embed" in name else gain * parameter.shape[1] ** -0.5)
        parameter.data = values.to(dtype)
    transformers.utils.logging.disable_progress_bar()
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    write_tokenizer(Path(folder), model.config.vocab_size)
    return model.float()


def write_tokenizer(folder, vocab_size=SHAPE["vocab_size"]):
    """A byte-level BPE with `<pad>`, `<s>` and `</s>` as ids 0 to 2. It puts `<s>` before a text."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=["<pad>", "<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_CORPUS], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<pad>",
        chat_template=CHAT_TEMPLATE,
    ).save_pretrained(folder)


def write_sentencepiece(folder):
    """As Llama 2's: words start with a space, which the first loses, and other characters become bytes."""
    names = [
        "<unk>",
        "<s>",
        "</s>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *"▁Helowrd",
        "▁w",
        "▁H",
        "ll",
    ]
    merges = [("▁", "w"), ("▁", "H"), ("l", "l")]
    backend = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, merges, byte_fallback=True))
    backend.add_special_tokens(names[:3])
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)


def edit_config(folder, without=(), **changes):
    config = json.loads((folder / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key not in without}
    (folder / "config.json").write_text(json.dumps(kept | changes))
