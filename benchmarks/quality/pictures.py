"""Holds SmolVLM's greedy tokens in f32 to transformers', on pictures of several shapes and on two at once.

    python -m benchmarks.quality.pictures BUNDLE

It builds BUNDLE if that is missing. tank starts from the pictures and the messages, as a user does.
"""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw

import tank_export
import tank_runtime

MODEL, TOKENS = "HuggingFaceTB/SmolVLM-256M-Instruct", 24
#: The widths and heights of each message's pictures.
MESSAGES = [[(640, 300)], [(90, 700)], [(1201, 250), (33, 140)]]


def drawing(size: tuple[int, int]) -> Image.Image:
    """Coloured discs and a word, on a gradient."""
    rng = np.random.default_rng(size)
    image = Image.linear_gradient("L").resize(size).convert("RGB")
    pen = ImageDraw.Draw(image)
    for _ in range(4):
        pen.circle(tuple(rng.integers(0, size)), min(size) // 4, tuple(map(int, rng.integers(0, 256, 3))))
    pen.text((4, 4), "tank", "yellow", font_size=min(size) // 3)
    return image


@torch.no_grad()
def main() -> None:
    if not (bundle := Path(sys.argv[1])).exists():
        tank_export.build(MODEL, bundle, target="cpu", dtype="f32")
    ours, processor = (
        tank_runtime.load(bundle),
        transformers.AutoProcessor.from_pretrained(MODEL, backend="pil"),
    )
    theirs = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    for sizes in MESSAGES:
        parts = [{"type": "image", "image": drawing(size)} for size in sizes]
        messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "Describe what you see."}]}]
        (reply,) = ours.chat(messages, max_tokens=TOKENS)
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(text=text, images=[[part["image"] for part in parts]], return_tensors="pt")
        length = inputs["input_ids"].shape[1]
        wanted = theirs.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)[0, length:].tolist()
        if list(reply.token_ids) != wanted:
            sys.exit(f"{sizes}: tank says {reply.text!r}, and transformers {processor.decode(wanted)!r}.")
        print(f"{sizes}: {length} tokens, and the same {len(wanted)} after them: {reply.text!r}", flush=True)


if __name__ == "__main__":
    main()
