"""A pytest plugin: tests marked `soft_roce` run only under deploy/soft-roce/run."""

import os

import pytest


def pytest_collection_modifyitems(items):
    if "SOFT_ROCE_DEVICE" in os.environ:
        return
    skip = pytest.mark.skip(reason="needs a Soft-RoCE device; run `make test-soft-roce`")
    for item in items:
        if item.get_closest_marker("soft_roce"):
            item.add_marker(skip)
