"""Whether a run was what it was meant to be, and whether several can be compared."""

from collections.abc import Iterable, Mapping

from uccl_bench.errors import UsageError
from uccl_bench.nccl.perf.run import Run

QPS = "NCCL_IB_QPS_PER_CONNECTION"


def contradiction(run: Run, variables: Mapping[str, str]) -> str | None:
    """How NCCL's log shows that these variables did not take effect, or None if they did."""
    network, policy = variables.get("NCCL_NET"), variables.get("UCCL_PY_TUNER_POLICY")
    pairs = run.logged(rf"{QPS} set by environment to (\d+)") or ["1"]
    if network and (others := [name for name in run.networks if name != network]):
        return f"shows the network {', '.join(others)}, not {network}; let NCCL_NET through"
    if QPS in variables and pairs != [variables[QPS]]:
        return f"does not show {QPS}={variables[QPS]}; let that variable through"
    if variables.get("NCCL_TUNER_PLUGIN") == "none":
        return (
            "shows the tuner in a stock run; let NCCL_TUNER_PLUGIN through" if run.tuned else None
        )
    if not policy:
        return None
    if not run.tuned:
        return (
            "does not show the tuner; it needs NCCL 2.21 or later, and uccl-py at the same path "
            "on every node"
        )
    if others := sorted({*run.logged(r"TUNER/UCCLpy: policy \w+ from (.*): \d+ of")} - {policy}):
        return f"shows the policy {others[0]}, not {policy}; let UCCL_PY_TUNER_POLICY through"
    if len(run.logged(r"TUNER/UCCLpy: policy (\w+) from")) > 1:
        return f"shows several policies; give every node the same {policy}"
    return None


def host_without_log(run: Run) -> str | None:
    """Describes a host that logged nothing. It lacked NCCL_DEBUG, and so the other variables."""
    for host in sorted({rank.host for rank in run.ranks.values()}):
        if not any(name.endswith(host) for name in run.log_hosts):
            return (
                f"has nothing from {host}; have the script pass NCCL_* and UCCL_PY_* to every "
                "rank, and their output back"
            )
    return None


def require_alike(runs: Iterable[Run], ignoring: str = "") -> None:
    """Raises if the runs differ in anything but the choice under test, which would skew times."""
    first: dict[str, tuple[str, Run]] = {}
    for run in runs:
        facts = run.conditions | {"program": run.program, "network": " and ".join(run.networks)}
        if shape := run.shape:
            facts["job"] = "{} ranks on {} nodes".format(*shape)
        for name, value in facts.items():
            if not value or name == ignoring:
                continue
            expected, other = first.setdefault(name, (value, run))
            if value != expected:
                raise UsageError(
                    f"{other.source} and {run.source} cannot be compared, as they differ in "
                    f"{name}: {expected} against {value}; run them alike"
                )
