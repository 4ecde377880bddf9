"""How many of a token's experts a GPU would hold, if it kept the most used ones and not whole layers.

    python -m benchmarks.cpu.hot_experts

Decoding with experts in host memory takes as long as the bus needs for those that the GPU lacks. This counts
them for a real model's routers, in transformers. The most used are chosen on one text and tried on another.
"""

from __future__ import annotations

import collections
import inspect
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers

MODEL, TOKENS = "ibm-granite/granite-3.1-1b-a400m-instruct", 384
#: The share of gpt-oss-120b's experts that fits into 24 GiB.
HELD = 11 / 36


@torch.no_grad()
def choices(model: transformers.PreTrainedModel, tokens: list[int]) -> np.ndarray:
    """`[tokens, chosen * layers]`: the experts that each token uses, numbered through all layers."""
    config, logits = model.config, []
    routers = [each for name, each in model.named_modules() if name.endswith(".router")]
    hooks = [
        each.register_forward_pre_hook(
            lambda router, given: logits.append(given[0] @ next(router.parameters()).T)
        )
        for each in routers
    ]
    model.model(torch.tensor([tokens]))
    for hook in hooks:
        hook.remove()
    best = torch.stack([each.reshape(len(tokens), -1) for each in logits], 1).topk(config.num_experts_per_tok)
    return (best.indices + config.num_local_experts * torch.arange(len(routers))[:, None]).flatten(1).numpy()


def recently_used(used: np.ndarray, room: int, experts: int) -> float:
    """Each layer has its own room, or a pass over the layers would evict everything before its reuse."""
    held, hits = collections.defaultdict(collections.OrderedDict), 0
    for row in used.tolist():
        hits += sum(expert in held[expert // experts] for expert in row)
        for expert in row:
            (own := held[expert // experts])[expert] = None
            own.move_to_end(expert)
            if len(own) > room:
                own.popitem(last=False)
    return hits / used.size


def main() -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer, experts = transformers.AutoTokenizer.from_pretrained(MODEL), model.config.num_local_experts
    texts = {
        "prose": topics["naming"],
        "other prose": topics["objects"],
        "code": inspect.getsource(collections)[3000:],
    }
    used = {name: choices(model, tokenizer.encode(text[:9000])[:TOKENS]) for name, text in texts.items()}
    counts = np.bincount(used.pop("prose").ravel(), minlength=experts * model.config.num_hidden_layers)
    hottest = np.argsort(-counts)[: round(HELD * len(counts))]
    for name, own in used.items():
        most_used = np.isin(own, hottest).mean()
        print(
            f"{name}: whole layers hold {HELD:.0%}, the most used in prose {most_used:.0%}, "
            f"the most recently used {recently_used(own, round(HELD * experts), experts):.0%}"
        )


if __name__ == "__main__":
    main()
