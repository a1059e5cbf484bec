"""Ray's collective backend and tensor transport, and the example, on a real local cluster."""

import ast
import re
import sys

import pytest

from frameworks.confined import output_of


@pytest.mark.timeout(600)
def test_ray__collectives_tensors_failure_and_the_example():
    output = output_of(sys.executable, "ray_driver.py")
    assert output.count("checked ") == 3

    steps = list(map(ast.literal_eval, re.findall(r"the workers' errors are (.*)", output)))
    assert ["".join(errors) for errors in steps] == ["a", "abc", "abc", "bc", "bc"]
    # All workers have the same weights, and those are better at each step.
    errors = [error for each in steps for error in set(each.values())]
    assert len(errors) == len(steps)
    assert errors == sorted(set(errors), reverse=True)
