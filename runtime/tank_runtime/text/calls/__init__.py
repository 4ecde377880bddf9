"""Tool calls. A syntax is a file that makes a `CallFormat`, and a line here."""

from . import (
    deepseek,
    dsml,
    gemma4,
    glm,
    granite3,
    hermes,
    kimi,
    lfm2,
    llama3,
    minimax,
    mistral,
    nemotron,
    olmo3,
    qwen3_coder,
)

#: Of those that share a trigger, the first is meant where a template only names that.
FORMATS = (
    hermes.HERMES,
    llama3.LLAMA_3,
    qwen3_coder.QWEN3_CODER,
    glm.GLM,
    glm.GLM_4_5,
    granite3.GRANITE_3,
    *mistral.MISTRALS,
    olmo3.OLMO_3,
    gemma4.GEMMA_4,
    *deepseek.DEEPSEEKS,
    dsml.DSML,
    minimax.MINIMAX_M2,
    kimi.KIMI_K2,
    nemotron.NEMOTRON_NANO_2,
    lfm2.LFM2,
)
