"""Plans for collectives: what each rank sends, receives and reduces, as plain data."""

from uccl_scheduler._collectives import all_reduce, barrier
from uccl_scheduler._plan import Action, Area, Plan, Step

__all__ = ["Action", "Area", "Plan", "Step", "all_reduce", "barrier"]
