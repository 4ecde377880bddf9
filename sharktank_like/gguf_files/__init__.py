"""GGUF files as llama.cpp reads and writes them. The tokenizer inside one is for the runtime to read."""
