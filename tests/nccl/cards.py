"""Makes virtual NICs look like the ports of one PCI card, which NCCL needs in order to fuse."""

from pathlib import Path

from uccl_bench.lab import linux


def describe_card(folder):
    """Returns the card's two functions, as far as NCCL and the plugin read them."""
    (folder / "pci").mkdir(parents=True)
    functions = [folder / f"0000:e5:00.{function}" for function in (0, 1)]
    for function in functions:
        function.mkdir()
        (function / "subsystem").symlink_to(folder / "pci")
    return functions


def put_on_one_card(folder, kind, names):
    """Changes /sys/class/KIND for this thread and its descendants. `folder` must not exist."""
    real, shown = Path("/sys/class", kind), folder / kind
    for name, function in zip(names, describe_card(folder), strict=True):
        (shown / name).mkdir(parents=True)
        (shown / name / "device").symlink_to(function)
        for entry in (real / name).glob("*"):
            if entry.name != "device":
                (shown / name / entry.name).symlink_to(entry.resolve())
    linux.unshare(linux.CLONE_NEWNS)
    linux.mount("none", "/", flags=linux.MS_PRIVATE_RECURSIVE)
    linux.mount(str(shown), str(real), flags=linux.MS_BIND)
