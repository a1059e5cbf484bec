"""The fabric that a topology file describes, as fields of a scenario's topology."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from uccl_bench.scenario.model import Topology
from uccl_parsing.schema import normalize

if TYPE_CHECKING:
    from uccl_scheduler._topology import Topology as TopologyFile

FIXED_BY_FILE = ("hosts", "leaves", "racks", "pods")


def fields_of(
    file: "TopologyFile", below: Mapping[str, object], above: Mapping[str, object]
) -> dict[str, Any]:
    """What the file changes in the fields `below` it. Those `above` it will then replace these."""
    links = {"rate": file.rate and f"{file.rate} bit/s", "nics": file.nics}
    links = {name: value for name, value in links.items() if value}
    merged = {normalize(name): value for name, value in {**below, **links, **above}.items()}
    try:
        known = Topology.model_validate(
            {name: merged[name] for name in ("rate", "nics", "spines") if name in merged}
        )
    except ValidationError:
        known = Topology()  # The scenario's own check reports it, with its line or flag.
    # With another rate than the file's, racks stay as oversubscribed as they were.
    spines = uplinks(file, file.rate or known.rate, known.host_rate / known.rate)
    hosts = [len(rack.hosts) for rack in file.racks]
    return links | shape(file, hosts, known.spines if "spines" in above else spines)


def slowest_uplink(file: "TopologyFile") -> int | None:
    return min(filter(None, (rack.uplink or file.uplink for rack in file.racks)), default=None)


def uplinks(file: "TopologyFile", rate: int, nics: float) -> int:
    """A leaf's links of this rate: the slowest uplink's worth, or one for each NIC of a rack."""
    uplink = slowest_uplink(file)
    largest = max(len(rack.hosts) for rack in file.racks)
    return max(1, round(uplink / rate if uplink else largest * nics))


def shape(file: "TopologyFile", hosts: Sequence[int], spines: int) -> dict[str, Any]:
    """The switches for so many hosts in each of the file's racks. Unused racks are left out."""
    whole = file.racks_by_pod()
    pods = [used for pod in whole if (used := [hosts[rack] for rack in pod if hosts[rack]])]
    # Leaf l is in pod l % pods, so empty leaves fill up the smaller pods. A fabric has two or more.
    leaves = [count for row in zip_longest(*pods, fillvalue=0) for count in row]
    leaves += [0] * (len(leaves) == 1)
    return {
        "hosts": sum(leaves),
        "leaves": len(leaves),
        "racks": leaves if len(set(leaves)) > 1 else [],
        "spines": spines,
        "pods": len(pods),
        "cores": spines * max(map(len, whole)) if len(pods) > 1 else 0,
    }
