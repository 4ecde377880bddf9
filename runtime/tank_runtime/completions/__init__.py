"""Between the engine and its callers: what Python and the server both do with a request and its reply."""
