"""A model on Ray: several copies of it, and its stages on several machines."""
