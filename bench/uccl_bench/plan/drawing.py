"""A timeline, as what each rank receives."""

from pathlib import Path

from uccl_bench import units
from uccl_scheduler import Timeline

_COLUMNS = 72
_ROWS_MAX = 32


def as_text(timeline: Timeline, ranks: int) -> list[str]:
    rows: list[list[set[int]]] = [
        [set() for _ in range(_COLUMNS)] for _ in range(min(ranks, _ROWS_MAX))
    ]
    scale = _COLUMNS / timeline.seconds
    for message in timeline.messages:
        if message.receiver < len(rows):
            first, last = round(message.start * scale), round(message.stop * scale)
            for senders in rows[message.receiver][first:last]:
                senders.add(message.sender)
    lines = ["How many ranks are sending to each (+ is more than 9):"]
    for rank, row in enumerate(rows):
        lines.append(f"{rank:5}  " + "".join(".123456789+"[min(len(cell), 10)] for cell in row))
    return [*lines, f"{'':7}0{units.format_seconds(timeline.seconds):>{_COLUMNS - 1}}"]


def write(timeline: Timeline, ranks: int, title: str, path: Path) -> None:
    """A row for each receiver, with a stripe for each of its senders."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    from uccl_bench.results.charts import STYLE

    divisor, unit = units.time_unit(timeline.seconds)
    spans: list[dict[int, list[tuple[float, float]]]] = [{} for _ in range(ranks)]
    for sender, receiver, _, start, stop in timeline.messages:
        spans[receiver].setdefault(sender, []).append((start / divisor, (stop - start) / divisor))
    with rc_context(STYLE):
        figure = Figure(figsize=(9, min(12, 1.2 + 0.4 * ranks)), layout="constrained")
        axes = figure.subplots()
        for receiver, senders in enumerate(spans):
            for index, sender in enumerate(sorted(senders)):
                height = 0.8 / len(senders)
                stripe = receiver - 0.4 + index * height, height
                axes.broken_barh(senders[sender], stripe, color=f"C{sender % 10}", linewidth=0)
        axes.set(title=f"{title} (predicted)", xlabel=unit, ylim=(ranks - 0.5, -0.5))
        axes.set(
            ylabel="Receiver; a colour for each sender", yticks=range(0, ranks, -(-ranks // 16))
        )
        figure.savefig(path)
