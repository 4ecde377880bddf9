"""A preset of a Llama with two small layers."""

TOY_PRESET = """
[model]
architecture = "llama"
vocab_size = 320
hidden_size = 96
intermediate_size = 160
layers = 2
heads = 6
kv_heads = 2
head_dim = 16
norm_eps = 1e-5
max_seq_len = 1024
rope = {theta = 1e4, dim = 16}
[weights]
dtype = "f32"
quant = "fp8"
"""
