"""The speed and the coverage of `build_module`."""
