"""Cases that would take CI too long, and run only under `pytest -m thorough`."""

import pytest


def thorough_but(usual, cases):
    return [each if each in usual else pytest.param(each, marks=pytest.mark.thorough) for each in cases]
