"""Kernels for Hopper, in Gluon, where Triton's own scheduling cannot overlap the products with other work."""
