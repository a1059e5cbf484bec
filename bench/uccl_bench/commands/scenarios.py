"""What the commands that run scenarios share."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup


class RunByDefault(TyperGroup):
    """Reads `lab SCENARIO` as `lab run SCENARIO`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if args and args[0] not in (*self.commands, *ctx.help_option_names):
            args = ["run", *args]
        return super().parse_args(ctx, args)


def override(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=f"{text} [default: the scenario's]")


Name = Annotated[str, typer.Argument(metavar="SCENARIO", help="A built-in name or a YAML file.")]
Hosts = Annotated[int | None, override("N", "Hosts in all.")]
Leaves = Annotated[int | None, override("N", "Leaf switches.")]
Spines = Annotated[int | None, override("N", "Spine switches.")]
Rate = Annotated[str | None, override("BITS/S", "Rate of every link, like 50Mbit.")]
Nics = Annotated[str | None, override("N|RATES", "NICs of each host, like 2 or 200Mbit,100Mbit.")]
Stripe = Annotated[
    bool | None,
    typer.Option(
        "--stripe/--no-stripe",
        help="Use every NIC, or keep all but the first as spares. [default: the scenario's]",
        show_default=False,
    ),
]
Rails = Annotated[str | None, override("KIND", "routed, or isolated so that NIC n reaches only n.")]
Mtu = Annotated[str | None, override("BYTES", "MTU of every link.")]
Buffer = Annotated[str | None, override("BYTES", "Buffer of each switch port, like 64K.")]
Seed = Annotated[int, typer.Option(min=0, metavar="N", help="The first seed of the ECMP hashes.")]
Seeds = Annotated[int, typer.Option(min=1, max=10**6, metavar="N", help="Runs of each transport.")]
Size = Annotated[str | None, override("BYTES", "Size of the workload, like 4M.")]
Trainers = Annotated[int | None, override("N", "Hosts that publish weights.")]
Tensors = Annotated[int | None, override("N", "Tensors that the weights are in.")]
Algorithm = Annotated[
    str | None,
    typer.Option("--algo", metavar="NAME", help="Of the collective. [default: the scenario's]"),
]
NoStagger = Annotated[bool, typer.Option("--no-stagger", help="Also run without staggering.")]
Ablate = Annotated[
    bool, typer.Option("--ablate", help="Also run without spraying, credit and the window.")
]
Json = Annotated[
    Path | None, typer.Option("--output_file", "-J", metavar="FILE", help="Write JSON.")
]
Report = Annotated[
    list[Path] | None,
    typer.Option(metavar="FILE", help="Write a page (.html) or its picture (.svg, .png)."),
]


def split_names(groups: Iterable[str]) -> list[str]:
    return [name.strip().lower() for group in groups for name in group.split(",")]


def print_list(folder: Path) -> None:
    from uccl_bench.scenario import load

    for name in load.builtin_names(folder):
        print(f"{name:18}{load.load(load.find(name, folder)).description}")
