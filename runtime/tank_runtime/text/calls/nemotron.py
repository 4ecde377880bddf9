"""Nemotron Nano 2: a JSON list between tags. Nemotron 3 writes calls as Qwen3-Coder does."""

from .format import CallFormat

NEMOTRON_NANO_2 = CallFormat(
    "<TOOLCALL>", '{"name": "', '", "arguments": ', "}", ", ", "<TOOLCALL>[", "]</TOOLCALL>"
)
