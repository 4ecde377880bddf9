"""The cases that `tank doctor --kernels` and the tests hold each kernel against."""
