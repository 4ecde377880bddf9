"""C kernels for x86-64 CPUs with AVX2 or AVX-512, and the plans that launch them."""
