"""Models that tank takes from transformers: whether they are right, and how fast."""
