"""IREE's device, and the steps that run on it. Nothing else in the runtime imports IREE."""
