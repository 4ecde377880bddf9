"""Exports models to MLIR and compiles them."""
