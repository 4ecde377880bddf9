"""The HTTP side of the server: connections, who may call, bodies and the request log."""
