"""Holds what this release reads and writes against the files of format 1."""

import json
from pathlib import Path

import pytest

FOLDER = Path(__file__).with_name("v1")
# The fields of a result that follow from its command, and not from timing or the machine.
FIXED = {
    *("format", "evidence", "test", "wire", "scenario", "ideal_seconds", "capacity", "transport"),
    *("seed", "size", "count", "type", "redop", "root", "pattern", "protocol", "channels"),
    *("baseline", "complete", "out_of_bounds", "wrong", "chunk_bytes", "median_us", "reachable"),
}
_ENVIRONMENT = ("settings", "nccl_settings")  # whose keys are the variables that were set


def kept(name):
    return json.loads((FOLDER / name).read_text())


def assert_same_values(old, new, where="the file"):
    """Fields may have been added, but each that was there has its value."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert key in new, f"{where} has lost {key}"
            assert_same_values(value, new[key], f"{where}.{key}")
    elif isinstance(old, list):
        for index, pair in enumerate(zip(old, new, strict=True)):
            assert_same_values(*pair, f"{where}[{index}]")
    else:
        assert new == pytest.approx(old), where


def assert_same_fields(old, new, fixed=FIXED, where="the result"):
    """A script that read the old result finds each field, with the same kind of value."""
    if old is None or new is None:  # not measured
        return
    assert _kind(new) is _kind(old), where
    if isinstance(old, dict):
        for key, value in old.items():
            assert key in new, f"{where} has lost {key}"
            if key in fixed:
                assert_same_values(value, new[key], f"{where}.{key}")
            elif key not in _ENVIRONMENT:
                assert_same_fields(value, new[key], fixed, f"{where}.{key}")
    elif isinstance(old, list):
        assert new or not old, f"{where} is empty"
        for index, pair in enumerate(zip(old, new, strict=False)):
            assert_same_fields(*pair, fixed, f"{where}[{index}]")


def _kind(value):
    return float if type(value) is int else type(value)
