"""Plans for averages whose sums need more bits than the elements have.

The array is taken a part at a time. Each part is widened into scratch memory, reduced there in
place by the ordinary algorithm, and narrowed into the output. Two parts are under way at once, so
the links stay busy while one is converted.
"""

from collections.abc import Callable

from uccl_scheduler._builder import After, PlanBuilder, divide_up, usual_piece_bytes
from uccl_scheduler._cluster import Cluster
from uccl_scheduler._plan import Action, Area, Call, Plan, Step

_PARTS_AT_ONCE = 2
# A part has this many pieces, which bounds the scratch memory.
_PART_PIECES = 16
# A ring takes as many steps for a small part as for a large one. So among many ranks a part is
# larger, with one piece for every so many ranks.
_RANKS_PER_PIECE = 4
# Parts start at multiples of this many elements, so that they are aligned as the array is.
_ALIGNMENT = 16


def part_of(call: Call, cluster: Cluster) -> Call:
    """The call that reduces one part. Only the last part may be smaller."""
    part_bytes = usual_piece_bytes(cluster) * max(_PART_PIECES, cluster.size // _RANKS_PER_PIECE)
    blocks = cluster.size if call.collective == "reduce_scatter" else 1
    parts = max(1, divide_up(call.count * blocks * call.wide_itemsize, part_bytes))
    count = min(call.count, divide_up(call.count, parts * _ALIGNMENT) * _ALIGNMENT)
    return call._replace(count=count, itemsize=call.wide_itemsize, wide_itemsize=0)


def add_steps(builder: PlanBuilder, plan_for: Callable[[Call], Plan]) -> None:
    call, part = builder.call, part_of(builder.call, builder.cluster)
    stride = max(part.count, 1)
    counts = [min(stride, call.count - first) for first in range(0, max(call.count, 1), stride)]
    plans = {count: plan_for(part._replace(count=count)) for count in set(counts)}
    width = max(plan.sizes[Area.INPUT] + plan.scratch for plan in plans.values())
    busy: list[After] = [()] * min(len(counts), _PARTS_AT_ONCE)
    builder.scratch = width * len(busy)
    for index, count in enumerate(counts):
        slot = index % len(busy)
        busy[slot] = _add_part(
            builder, plans[count], index * stride, slot, slot * width, busy[slot]
        )


def _add_part(
    builder: PlanBuilder, plan: Plan, first: int, slot: int, base: int, free: After
) -> After:
    """Reduces the elements from `first` on, in scratch from `base`. Returns its last step."""
    rank, count, scratch = builder.rank, plan.call.count, Area.SCRATCH
    scatters = plan.call.collective == "reduce_scatter"
    # Conversions have a channel for each slot, so that none queues behind another part's.
    channel = 1 + max(step.channel for step in plan.steps) + slot
    widened: After = ()
    for block in range(builder.size if scatters else 1):
        span = base + block * count, base + (block + 1) * count
        origin = block * builder.call.count + first
        widen = Step(Action.WIDEN, rank, *span, Area.INPUT, scratch, free, origin=origin)
        widened += builder.add(widen._replace(channel=channel))

    bases = base, base + rank * count * scatters, base + plan.sizes[Area.INPUT]
    offset, queues = len(builder), set()
    for step in plan.steps:
        after = tuple(offset + earlier for earlier in step.after)
        if step.queue not in queues:
            queues.add(step.queue)
            after += widened
        origin = bases[step.source] + (step.start if step.origin is None else step.origin)
        start = origin if step.action == Action.SEND else bases[step.target] + step.start
        stop = start + step.stop - step.start
        builder.add(
            step._replace(
                start=start, stop=stop, source=scratch, target=scratch, after=after, origin=origin
            )
        )

    # The executor checks `after` only up to the first unfinished step, so the latest go first.
    reduced = tuple(reversed(range(offset, len(builder))))
    span = (first, first + count) if plan.sizes[Area.OUTPUT] else (0, 0)
    origin = bases[Area.OUTPUT]
    return builder.add(
        Step(Action.NARROW, rank, *span, scratch, after=reduced, channel=channel, origin=origin)
    )
