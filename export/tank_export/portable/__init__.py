"""Writes `model.mlir`, the program that stock IREE compiles without tank."""
