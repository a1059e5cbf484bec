"""Runs uccl-bench as a user does, and finds whatever it leaves running."""

import json
import os
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

COMMAND = str(Path(sys.executable).with_name("uccl-bench"))
_MARK = "UCCL_BENCH_TEST_MARK"


def bench(*arguments, status=0, env=None, prefix=(), **options):
    done = subprocess.run(
        [*prefix, COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
        **options,
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def bench_json(folder, *arguments, **options):
    path = folder / "results.json"
    done = bench(*arguments, "-J", path, **options)
    return json.loads(path.read_text()), done


def result_lines(done):
    return [line.split() for line in done.stdout.splitlines() if not line.startswith("#")]


def eventually(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextmanager
def running(*arguments):
    """Yields the command's process, and a function that lists it and all that descend from it."""
    mark = uuid.uuid4().hex

    def descendants():
        found = []
        for path in Path("/proc").glob("[0-9]*/environ"):
            with suppress(OSError):
                if f"{_MARK}={mark}".encode() in path.read_bytes():
                    found.append(int(path.parent.name))
        return found

    with subprocess.Popen(
        [COMMAND, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {_MARK: mark},
        start_new_session=True,
    ) as process:
        try:
            yield process, descendants
        finally:
            process.kill()


def with_patch(folder, source):
    """The environment in which every Python process first runs `source`."""
    (folder / "sitecustomize.py").write_text(source)
    return {"PYTHONPATH": str(folder)}
