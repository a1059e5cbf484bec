"""Marks for single cases of a parametrized test."""

import pytest


def slow(*values):
    """Cases that only `make test-slow` runs."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]
