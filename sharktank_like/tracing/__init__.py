"""Records what code computes on tensors that hold no data, and turns its plain torch into ops."""
