"""From a conversation to its prompt, and to the grammar and the readers of its reply."""
