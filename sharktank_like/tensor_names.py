"""The names of tensors in a checkpoint. They follow GGUF and sharktank, and parameter files store them."""

#: A linear's tensors are named by the linear and one of these suffixes.
WEIGHT, CODES, SCALE, INPUT_SCALE, BIAS = ".weight", ".weight:qs", ".weight:d", ".q_input:rscale", ".bias"
#: A matrix whose columns are reordered has this tensor too. It gives the input that each column multiplies.
ORDER = ".weight:order"
#: The KV scale of a block is `blk.N` and this suffix. It is one value, or one for keys and one for values.
KV_SCALE = ".kv_cache.quantizer:rscale"

QKV, OUTPUT = ("attn_q", "attn_k", "attn_v"), ("attn_output",)
GATE_UP, DOWN = ("ffn_gate", "ffn_up"), ("ffn_down",)
#: A block of attention and a gated MLP has these linears.
LINEARS = QKV + OUTPUT + GATE_UP + DOWN
#: Only these linears of latent attention may have a bias.
LATENT_BIASES = ("attn_q_a", "attn_kv_a_mqa", "attn_output")
