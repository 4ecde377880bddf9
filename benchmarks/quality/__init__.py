"""How far a model's logits are from their reference."""
