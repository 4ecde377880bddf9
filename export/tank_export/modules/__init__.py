"""A plain torch module as a bundle: its linears and attention become ops, and the rest is IREE's."""
