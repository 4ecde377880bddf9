"""The names of a bundle's files, and of the files in a checkpoint that a build folds into them."""

import re
from collections.abc import Iterable

MANIFEST = "manifest.json"
MLIR = "model.mlir"
VMFB = "model.vmfb"
PARAMETERS = "params.irpa"
CASES = "cases.safetensors"
SHORTFIN_CONFIG = "config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
CHAT_TEMPLATE = "chat_template.jinja"
#: A build sums up sentence-transformers' settings in this file.
POOLING = "pooling.json"
#: The layers that follow the pooling.
DENSE = "dense.safetensors"
#: A draft head has a program and weights of its own.
HEAD_MLIR, HEAD_VMFB, HEAD_PARAMETERS = "head.mlir", "head.vmfb", "head.irpa"
#: A tower has a program of its own. Its weights are among the model's, with this before their names.
TOWER_MLIR, TOWER_VMFB, TOWER_PREFIX = "tower.mlir", "tower.vmfb", "v."

PROGRAMS = (MLIR, VMFB, HEAD_MLIR, HEAD_VMFB, TOWER_MLIR, TOWER_VMFB)
#: A parameter file carries these too.
ASSETS = (TOKENIZER, TOKENIZER_CONFIG, CHAT_TEMPLATE, POOLING, DENSE)
BUNDLE_FILES = (MANIFEST, *PROGRAMS, PARAMETERS, HEAD_PARAMETERS, CASES, SHORTFIN_CONFIG, *ASSETS)


def later_programs(names: Iterable[str]) -> set[str]:
    """Those of the names that are VMFBs for a bundle's later targets."""
    return {name for name in names if re.fullmatch(r"(model|head|tower)\.[\w-]+\.vmfb", name)}


#: A build folds this file of a checkpoint into the manifest, and the next three into TOKENIZER_CONFIG.
GENERATION_CONFIG = "generation_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
MORE_TEMPLATES = "additional_chat_templates"
#: The processors of older checkpoints keep their template here, and a build makes CHAT_TEMPLATE of it.
PROCESSOR_TEMPLATE = "chat_template.json"
#: Kimi's checkpoints have this in place of TOKENIZER, and a build turns it into that.
TIKTOKEN = "tiktoken.model"
#: A build folds these into the manifest's entry for the tower.
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
