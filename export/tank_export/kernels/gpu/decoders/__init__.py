"""How linear.py reads each weight format: one file for each `Storage.decoder`.

Its `load` gives a tuple of tiles, one for each segment of a row. On NVIDIA GPUs `load_ptx` is used if there
is one, and its values are still to be multiplied by `PTX_FACTOR`. That of grouped.py also applies
the scales.
"""
