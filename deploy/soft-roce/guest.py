"""Runs one shell script in a QEMU guest that sees the host's files and has no network."""

import contextlib
import ctypes
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from image import HERE, GuestError, cache_folder, find_program, prepare

PR_SET_PDEATHSIG = 1
# Nehalem is the oldest CPU that NumPy accepts; emulating newer vector units is twice as slow.
ACCELERATORS = {"kvm": ("kvm", "host"), "emulation": ("tcg,thread=multi", "Nehalem")}
BOOT_SECONDS = {"kvm": 15, "emulation": 300}
# With several emulated CPUs, the kernel now and then panics while it patches its own code.
CPUS = {"kvm": min(len(os.sched_getaffinity(0)), 4), "emulation": 1}
BOOT_RETRIES = 2


class BootError(GuestError):
    """The guest never reached the command."""


@dataclass(frozen=True)
class Job:
    setup: list[list[str]]
    command: list[str]
    environment: dict[str, str]
    writable: list[Path]
    cpus: int | None  # None leaves it to the accelerator
    memory_mib: int
    timeout_seconds: float


def _script(job: Job) -> str:
    options = "trans=virtio,version=9p2000.L,msize=512000,cache=loose"
    mounts = [
        ["mount", "-t", "9p", "-o", options, f"share{index}", str(folder)]
        for index, folder in enumerate(job.writable)
    ]
    variables = [f"{name}={value}" for name, value in job.environment.items()]
    steps = [*mounts, *job.setup, ["cd", os.getcwd()]]
    # The inner shell keeps env from taking a program whose name has "=" for a variable. The last
    # line keeps the command from becoming process 1, which ignores signals.
    command = ["env", "-i", *variables, "/bin/sh", "-c", 'exec "$@"', "soft-roce", *job.command]
    lines = [f"{shlex.join(step)} || exit 125" for step in steps]
    return "\n".join([*lines, ": >/dev/job/started", shlex.join(command), "exit $?\n"])


def _escaped(path: Path) -> str:
    return str(path).replace(",", ",,")


def _qemu(job: Job, image: Path, folder: Path, accelerator: str) -> list[str]:
    accel, cpu = ACCELERATORS[accelerator]
    shares = {"host,readonly=on": Path("/"), "job": folder}
    shares.update({f"share{index}": path for index, path in enumerate(job.writable)})
    command = [
        find_program("qemu-system-x86_64"),
        *("-accel", accel, "-cpu", cpu, "-m", str(job.memory_mib)),
        *("-smp", str(job.cpus or CPUS[accelerator])),
        *("-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-nic", "none"),
        *("-kernel", str(image / "kernel"), "-initrd", str(image / "initramfs")),
        *("-append", "console=ttyS0 quiet panic=-1 mitigations=off no_timer_check"),
        *("-chardev", f"file,id=console,path={_escaped(folder / 'console')}"),
        *("-serial", "chardev:console"),
    ]
    for tag, path in shares.items():
        share = f"local,path={_escaped(path)},security_model=none,multidevs=remap,mount_tag={tag}"
        command += ["-virtfs", share]
    return command


def _die_with_parent() -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def _follow(qemu: subprocess.Popen[bytes], job: Job, folder: Path, boot_seconds: int) -> None:
    """Copies the command's output to ours until the guest stops or time runs out."""
    booted = False
    deadline = time.monotonic() + boot_seconds
    with open(folder / "stdout", "rb") as out, open(folder / "stderr", "rb") as err:
        while True:
            stopped = qemu.poll() is not None
            for source, sink in ((out, sys.stdout.buffer), (err, sys.stderr.buffer)):
                sink.write(source.read())
                sink.flush()
            if not booted and (folder / "booted").exists():
                booted = True
                deadline = time.monotonic() + job.timeout_seconds
            late = time.monotonic() > deadline
            if stopped or (late and not booted):
                return
            if late:
                raise subprocess.TimeoutExpired(job.command, job.timeout_seconds)
            time.sleep(0.05)


def _boot(job: Job, image: Path, accelerator: str) -> int:
    with tempfile.TemporaryDirectory(prefix="soft-roce-") as name:
        folder = Path(name)
        shutil.copy(HERE / "supervise", folder)
        (folder / "command").write_bytes(os.fsencode(_script(job)))
        for stream in ("stdout", "stderr", "status", "console"):
            (folder / stream).touch()
        with open(folder / "qemu", "wb") as log:
            qemu = subprocess.Popen(
                _qemu(job, image, folder, accelerator),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                preexec_fn=_die_with_parent,
            )
        try:
            _follow(qemu, job, folder, BOOT_SECONDS[accelerator])
        finally:
            qemu.kill()
            qemu.wait()
        if status := (folder / "status").read_text():
            return int(status)
        logs = "".join((folder / log).read_text(errors="replace") for log in ("console", "qemu"))
        if (folder / "started").exists():
            raise GuestError(f"the guest stopped before the command ended:\n{logs[-6000:]}")
        raise BootError(f"the guest did not boot under {accelerator}:\n{logs[-6000:]}")


def run(job: Job, accelerator: str) -> int:
    """Returns the command's exit status."""
    image = prepare()
    if accelerator == "kvm":
        return _boot(job, image, accelerator)
    # Nested virtual machines may offer a /dev/kvm that cannot run a guest. Only booting one tells,
    # so a failure is remembered until the host restarts.
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()
    failure_file = cache_folder() / "kvm-failed"
    known_bad = failure_file.exists() and failure_file.read_text() == boot_id
    if accelerator == "auto" and os.access("/dev/kvm", os.R_OK | os.W_OK) and not known_bad:
        with contextlib.suppress(BootError):
            return _boot(job, image, "kvm")
        print("soft-roce: KVM cannot boot the guest here; emulating", file=sys.stderr)
        failure_file.write_text(boot_id)
    # An emulated kernel now and then panics as it starts. The command has not run, so try again.
    for _ in range(BOOT_RETRIES):
        try:
            return _boot(job, image, "emulation")
        except BootError as error:
            print(f"soft-roce: {error}\nsoft-roce: booting again", file=sys.stderr)
    return _boot(job, image, "emulation")
