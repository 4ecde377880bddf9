"""The processes that prepare costly requests and compute their grammars' masks."""
