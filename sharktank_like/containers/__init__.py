"""Files of named tensors. A container knows nothing about models."""
