"""Checks that NCCL would load the plugin and the tuner, by its variables and its conf files."""

import ctypes
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import uccl_py
from uccl_bench import internals
from uccl_bench.doctor import gpus
from uccl_bench.doctor.findings import Finding, error, ok, warning
from uccl_bench.errors import BenchError
from uccl_bench.nccl import env
from uccl_bench.nccl.library import find_library
from uccl_bench.nccl.proxy_emulator.library import Library
from uccl_bench.nccl.proxy_emulator.net import Net, NetError

_NAME = "UCCLpy"
_ENABLE = 'run `eval "$(uccl-bench env)"` on every host, before the job'
# These versions of NCCL take GPU-initiated networking (GIN) from the net plugin; ours has none.
_WITHOUT_GIN = range(22807, 22907)


def examine(
    devices: Sequence[uccl_py.Device], settings: Mapping[str, Any], wait: float
) -> tuple[dict[str, Any], list[Finding]]:
    """Starts the plugin that NCCL would load if that is ours, and otherwise the installed one."""
    chosen, selection = _selection()
    digest, findings = _tuner(settings["tuner_policy"])
    facts = {"selected": False, "starts": False, "policy": digest}
    try:
        net = Net((chosen or Library(uccl_py.plugin_path())).table)
    except NetError as problem:
        # If it is not selected, this may be a host for Python jobs, which do not need the plugin.
        reason = str(problem).rpartition("failed: ")[2].partition(". To run over")[0]
        refusal = (error if chosen else warning)(
            "plugin",
            f"the plugin loads, but refuses to start: {reason}",
            "mend that or, to run NCCL over kernel sockets, set UCCL_PY_WIRE=udp",
        )
        findings += [refusal, selection] if selection.level != "ok" else [refusal]
        return facts, findings
    except (BenchError, uccl_py.Error) as problem:
        return facts, [_missing(problem), *findings]
    try:
        findings += gpus.examine(net, devices, settings["gpu_direct"], wait)
    finally:
        net.finalize()
    if chosen and any(device.wire != "udp" for device in devices):
        findings += _releases()
    return facts | {"selected": bool(chosen), "starts": True}, [selection, *findings]


def _missing(problem: Exception) -> Finding:
    reason = str(problem).partition("; give")[0]
    return error("plugin", reason, f"install uccl-py here, and {_ENABLE}")


def _selection() -> tuple[Library | None, Finding]:
    """Returns our plugin if NCCL would choose it, and the finding to report if it then starts."""
    named, forced = internals.nccl_variable("NCCL_NET_PLUGIN"), internals.nccl_variable("NCCL_NET")
    wanted = forced is not None and forced.lower() == _NAME.lower()
    loaded: dict[str, Library] = {}
    problems = []
    for entry in filter(None, (named or "libnccl-net.so").split(",")):
        try:
            # In this variable even "ib" and "socket" are parts of a file's name to NCCL, whereas
            # `Library` would take them for NCCL's own transports.
            library = Library(
                entry if "/" in entry or ".so" in entry else f"libnccl-net-{entry}.so"
            )
        except BenchError as problem:
            problems.append(problem)
        else:
            loaded.setdefault(library.name, library)

    first = next(iter(loaded), None)
    if _NAME in loaded and wanted:
        return loaded[_NAME], ok("plugin", "it starts, and NCCL will use it")
    if _NAME in loaded and forced:
        return None, error("plugin", f"NCCL_NET={forced} keeps NCCL from using the plugin", _ENABLE)
    if first == _NAME:
        message = "without NCCL_NET, a host where the plugin fails would use another network"
        return loaded[_NAME], warning(
            "plugin", f"{message} in silence, and the job would hang", _ENABLE
        )
    if problems and not loaded and (named or "none").lower() != "none":
        return None, _missing(problems[0])
    if wanted:
        return None, error("plugin", f"NCCL_NET={forced}, but NCCL would not load it", _ENABLE)
    if named and first:
        return None, warning("plugin", f"NCCL_NET_PLUGIN selects {first}, not {_NAME}", _ENABLE)
    return None, ok("plugin", "it starts; NCCL will use it only after `uccl-bench env`")


def _tuner(policy: str) -> tuple[str | None, list[Finding]]:
    """Returns the digest of the policy that NCCL would follow, if any, and the findings."""
    loads = _loads_our_tuner()
    if not policy:
        message = "NCCL would load the tuner, which fails without a policy"
        fix = "set UCCL_PY_TUNER_POLICY, or unset NCCL_TUNER_PLUGIN"
        return None, [error("tuner", message, fix)] if loads else []
    try:
        digest = f"{env.policy_digest(Path(policy)):016x}"
    except BenchError as problem:
        return None, [error("tuner", str(problem), "correct it, or unset UCCL_PY_TUNER_POLICY")]
    if not loads:
        message = f"NCCL would not load the tuner here, and so ignores {policy}"
        return None, [warning("tuner", message, _ENABLE)]
    return digest, [ok("tuner", f"NCCL will follow {policy}")]


def _loads_our_tuner() -> bool:
    named = internals.nccl_variable("NCCL_TUNER_PLUGIN") or "libnccl-tuner.so"
    for name in (named, f"libnccl-tuner-{named}.so"):
        with suppress(OSError):
            return hasattr(ctypes.CDLL(name), "ucclpyPolicyDigest_v1")
    return False


def _releases() -> Iterator[Finding]:
    """Warns of an NCCL that loses GIN: the system's, or the one in the wheel that PyTorch uses."""
    # The system's comes first, because this name would find the wheel's once that is loaded.
    names = ["libnccl.so.2"]
    with suppress(BenchError):
        names.append(str(find_library()))
    for name in names:
        code = ctypes.c_int()
        with suppress(OSError):
            ctypes.CDLL(name).ncclGetVersion(ctypes.byref(code))
        if (version := code.value) in _WITHOUT_GIN:
            yield warning(
                "gin",
                f"with the plugin, NCCL 2.{version // 100 % 100}.{version % 100} ({name}) has no "
                "GPU-initiated networking, so jobs that use its device API across hosts fail",
                "for such jobs, such as those on NCCL EP, use NCCL 2.29.7 or later",
            )
