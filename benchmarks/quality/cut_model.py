"""Cuts a Llama-style checkpoint down to a few layers and a small vocabulary, to carry real weights lightly.

python -m benchmarks.quality.cut_model HuggingFaceTB/SmolLM2-135M-Instruct small
"""

import argparse
import json
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--vocab-size", type=int, default=4096)
    args = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype="auto")
    model.model.layers = model.model.layers[: args.layers]
    model.config.num_hidden_layers = args.layers
    model.resize_token_embeddings(args.vocab_size)
    model.save_pretrained(args.folder)

    # A BPE vocabulary is in the order of its merges, so its first part is a vocabulary too.
    AutoTokenizer.from_pretrained(args.model).save_pretrained(args.folder)
    path = args.folder / "tokenizer.json"
    tokenizer = json.loads(path.read_text(encoding="utf-8"))
    bpe = tokenizer["model"]
    bpe["vocab"] = {piece: id_ for piece, id_ in bpe["vocab"].items() if id_ < args.vocab_size}
    bpe["merges"] = [pair for pair in bpe["merges"] if "".join(pair) in bpe["vocab"]]
    path.write_text(json.dumps(tokenizer), encoding="utf-8")


if __name__ == "__main__":
    main()
