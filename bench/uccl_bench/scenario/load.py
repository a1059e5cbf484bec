"""Finding and reading scenario files."""

from collections.abc import Mapping
from pathlib import Path

from uccl_bench import names
from uccl_bench.errors import UsageError
from uccl_bench.scenario import racks
from uccl_bench.scenario.model import VERSION, Scenario
from uccl_parsing import schema, yaml_file
from uccl_scheduler import read_topology

BUILTIN = Path(__file__).with_name("builtin")
SIMULATED = Path(__file__).with_name("simulated")
_EXPECTED = (
    "scenario, with the fields version and workload; "
    "`uccl-bench lab show permutation` prints an example"
)

Overrides = Mapping[str, Mapping[str, object]]


def builtin_names(folder: Path = BUILTIN) -> list[str]:
    return sorted(path.stem for path in folder.glob("*.yaml"))


def find(name: str, folder: Path = BUILTIN) -> Path:
    """The built-in scenario of this name, however it is hyphenated, or else the file.

    The simulator knows the lab's as lab/NAME.
    """
    if folder == SIMULATED and name.startswith("lab/") and not Path(name).exists():
        return find(name.removeprefix("lab/"))
    known = builtin_names(folder)
    if found := names.find(name, known):
        return folder / f"{found}.yaml"
    path = Path(name)
    if path.exists() and not path.is_dir():
        return path
    raise UsageError(f"{name} is neither a file nor a built-in scenario ({', '.join(known)})")


def load(path: Path, overrides: Overrides | None = None) -> Scenario:
    """Reads a scenario. `overrides` replace fields, by section; None leaves one alone.

    The topology's `file` stands for the fields that it gives. Those beside it come first.
    """
    label = path.stem if path.parent in (BUILTIN, SIMULATED) else None
    try:
        document = yaml_file.read(path, version=VERSION, expected=_EXPECTED, label=label)
        fields = document.fields
        fields["name"] = fields.get("name") or path.stem
        flags: dict[str, str] = {}
        if isinstance(fields.get("topology"), str):
            fields["topology"] = {"file": fields["topology"]}
        if isinstance(written := fields.get("topology"), dict):
            fields["topology"] = _with_file(written, {}, path.parent)
        for section, values in (overrides or {}).items():
            given = {name: value for name, value in values.items() if value is not None}
            written = fields.get(section) or {}
            if given and isinstance(written, dict):
                flags |= {f"{section}.{name}": f"--{name.replace('_', '-')}" for name in given}
                given = _with_file(given, written, Path())
                kept = {k: v for k, v in written.items() if yaml_file.fold_key(k) not in given}
                fields[section] = kept | given
        return schema.validate(Scenario, document, flags)
    except yaml_file.FileError as error:
        raise UsageError(str(error)) from None


def _with_file(
    given: dict[str, object], below: Mapping[str, object], folder: Path
) -> dict[str, object]:
    """`given`, with what its `file` says in place of that. `below` has the fields under both."""
    own = {name: value for name, value in given.items() if name != "file"}
    if (name := given.get("file")) is None:
        return own
    if not isinstance(name, str | Path):
        raise UsageError("topology.file: expected the name of a topology file")
    if fixed := [field for field in racks.FIXED_BY_FILE if field in own]:
        raise UsageError(f"{name} gives the racks and their hosts, so leave out {fixed[0]}")
    return racks.fields_of(read_topology(folder / name), below, own) | own
