"""The veRL checkpoint engine. `make test-verl` runs this, in an environment that has veRL."""

import subprocess
import sys

import pytest

from frameworks.confined import CONFINED, output_of


@pytest.mark.timeout(1200)
def test_verl__its_manager_makes_exact_updates():
    assert output_of(sys.executable, "verl_driver.py").count("checked ") == 5


def test_verl__the_engine_may_be_imported_first():
    program = "import uccl_py.verl as ours, verl.checkpoint_engine as theirs\n"
    program += "assert theirs.CheckpointEngineRegistry.get('uccl_py') is ours.Engine"
    subprocess.run([*CONFINED, sys.executable, "-c", program], check=True)
