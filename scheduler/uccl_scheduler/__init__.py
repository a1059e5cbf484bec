"""Plans for collectives: what each rank sends, receives and reduces, as plain data."""

import os
from typing import TYPE_CHECKING

from uccl_scheduler._cluster import Cluster
from uccl_scheduler._collectives import ALGORITHMS, choose, estimate, plan
from uccl_scheduler._graph import PlanError
from uccl_scheduler._plan import Action, Area, Call, Plan, Step
from uccl_scheduler._timeline import Timeline, timeline
from uccl_scheduler._verify import verify

if TYPE_CHECKING:
    from uccl_scheduler._topology import Topology

__all__ = [
    "ALGORITHMS",
    "Action",
    "Area",
    "Call",
    "Cluster",
    "Plan",
    "PlanError",
    "Step",
    "Timeline",
    "choose",
    "estimate",
    "plan",
    "read_topology",
    "timeline",
    "verify",
]


def read_topology(path: str | os.PathLike[str]) -> "Topology":
    """Reads our YAML or Slurm's topology.conf. A bad one raises a ValueError with the line."""
    # Its libraries take a tenth of a second to import, which most jobs need not spend.
    from uccl_scheduler import _topology

    return _topology.read(path)
