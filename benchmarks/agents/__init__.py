"""Coding agents against `tank serve`."""
