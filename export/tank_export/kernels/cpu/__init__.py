"""C kernels for CPUs, and the plans that launch them. arch/ has what is particular to an instruction set."""
