"""Turns `model.mlir` into what `iree-compile` gets: tuned HAL code, or the portable program."""
