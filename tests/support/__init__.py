"""What tests share. No test file imports another."""

from pathlib import Path

#: The root of the repository.
ROOT = Path(__file__).parents[2]
