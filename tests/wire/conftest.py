"""A test that takes `rig` runs as the plugin's scenarios do, in a process of its own."""

from nccl.contract.conftest import _for_pyfunc_call, pytest_pyfunc_call, workers  # noqa: F401
