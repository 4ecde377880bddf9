"""How linear.c reads each weight format: one header for each `Storage.decoder`.

A header defines `IN_PAIRS` (whether a chunk comes out as its even columns and then its odd ones),
`CODE_FACTOR` (what its values are still to be multiplied by), `decode` and `decoded`.
grouped.h is for the kernels of grouped.c, which multiply integers.
"""
