"""Run each from the repository's root, as in `python -m benchmarks.cpu.dense --help`."""
