"""The example of two services."""

import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/services.py"


def test_example__serves_one_client_after_another(tmp_path):
    def command(role):
        return [sys.executable, EXAMPLE, role, tmp_path / "handle"]

    with subprocess.Popen(command("serve"), stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout.readline() == "serving on lo\n"
            for _ in range(2):
                assert subprocess.check_output(command("ask"), text=True).splitlines() == [
                    "sent a sum of 4, and got back 8",
                    "sent a sum of 1048576, and got back 2097152",
                ]
                assert "a client has left" in server.stdout.readline()
        finally:
            server.kill()
