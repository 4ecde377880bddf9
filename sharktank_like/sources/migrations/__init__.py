"""Turns what earlier releases stored into today's form, so that no other code needs to know it."""
