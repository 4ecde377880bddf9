"""From torch functions to MLIR."""
