"""The names of a bundle's files."""

MANIFEST = "manifest.json"
MLIR = "model.mlir"
VMFB = "model.vmfb"
PARAMETERS = "params.irpa"
CASES = "cases.safetensors"
SHORTFIN_CONFIG = "config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
CHAT_TEMPLATE = "chat_template.jinja"
#: What sentence-transformers' settings come to.
POOLING = "pooling.json"
GENERATION_CONFIG = "generation_config.json"

#: What else transformers keeps of a tokenizer. A build folds these into TOKENIZER_CONFIG.
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
MORE_TEMPLATES = "additional_chat_templates"
#: Of a head that drafts.
HEAD_MLIR, HEAD_VMFB, HEAD_PARAMETERS = "head.mlir", "head.vmfb", "head.irpa"
