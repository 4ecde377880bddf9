"""Tool calls. A syntax is a file that makes a `CallFormat`, and a line here."""

from . import deepseek, dsml, gemma4, glm, granite3, hermes, llama3, mistral, olmo3, qwen3_coder

#: Of those that share a trigger, the first is meant where a template only names that.
FORMATS = (
    hermes.HERMES,
    llama3.LLAMA_3,
    qwen3_coder.QWEN3_CODER,
    glm.GLM,
    granite3.GRANITE_3,
    *mistral.MISTRALS,
    olmo3.OLMO_3,
    gemma4.GEMMA_4,
    *deepseek.DEEPSEEKS,
    dsml.DSML,
)
