"""Finding and reading scenario files."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from uccl_bench.errors import UsageError
from uccl_bench.scenario.model import VERSION, Fault, Scenario, Topology, Workload

BUILTIN = Path(__file__).with_name("builtin")
_SECTIONS: dict[str, type[BaseModel]] = {
    "topology": Topology,
    "workload": Workload,
    "faults": Fault,
}

Overrides = Mapping[str, Mapping[str, object]]


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which PyYAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value} is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# Numbers stay text until their field reads them: to YAML, 010 is eight and 1:30 is ninety.
for _tag in ("int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def builtin_names(folder: Path = BUILTIN) -> list[str]:
    return sorted(path.stem for path in folder.glob("*.yaml"))


def find(name: str, folder: Path = BUILTIN) -> Path:
    """The built-in scenario of this name, however it is hyphenated, or else the file."""
    names = builtin_names(folder)
    for known in names:
        if known.replace("-", "") == name.lower().replace("-", "").replace("_", ""):
            return folder / f"{known}.yaml"
    path = Path(name)
    if path.exists() and not path.is_dir():
        return path
    raise UsageError(f"{name} is neither a file nor a built-in scenario ({', '.join(names)})")


def load(path: Path, overrides: Overrides | None = None) -> Scenario:
    """Reads a scenario. `overrides` replace fields, by section; None leaves one alone."""
    fields = _read(path)
    version = fields.pop("version", None)
    if version is None:
        raise UsageError(f"{path}: version is missing; add the line `version: {VERSION}`")
    if version not in (str(VERSION), f"{VERSION}.0"):
        raise UsageError(f"{path}: version is {version}, but this uccl-bench reads only {VERSION}")
    fields = {"name": path.stem} | {k: v for k, v in fields.items() if v is not None}

    flags: dict[str, str] = {}
    for section, values in (overrides or {}).items():
        given = {name: value for name, value in values.items() if value is not None}
        if given and isinstance(fields.setdefault(section, {}), dict):
            fields[section] |= given
            flags |= {f"{section}.{name}": f"--{name}" for name in given}
    try:
        return Scenario.model_validate(fields)
    except ValidationError as error:
        problems = [_explain(problem, flags) for problem in error.errors()]
        separator = "\n  " if len(problems) > 1 else " "
        label = path.stem if path.parent == BUILTIN else path
        raise UsageError(f"{label}:{separator}{separator.join(problems)}") from None


def _read(path: Path) -> dict[Any, Any]:
    try:
        # As bytes, so that PyYAML detects UTF-16 and a byte-order mark.
        documents = [d for d in yaml.load_all(path.read_bytes(), _Loader) if d is not None]
    except yaml.MarkedYAMLError as error:
        line = f" line {error.problem_mark.line + 1}:" if error.problem_mark else ""
        hint = "; use spaces, not tabs" if "'\\t'" in (error.problem or "") else ""
        if "\N{NO-BREAK SPACE}".encode() in path.read_bytes():
            hint += "; the file has no-break spaces, so replace them with ordinary ones"
        raise UsageError(f"{path}:{line} {error.problem}{hint}") from None
    except yaml.YAMLError:
        raise UsageError(f"{path}: this is not UTF-8 text; save it as UTF-8") from None
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise UsageError(
            f"{path}: expected one scenario, with the fields version and workload; "
            "`uccl-bench lab show permutation` prints an example"
        )
    return documents[0]


def _explain(problem: Mapping[str, Any], flags: Mapping[str, str]) -> str:
    location = problem["loc"]
    where = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in location).lstrip(".")
    if problem["type"] == "extra_forbidden":
        known = list((_SECTIONS[location[0]] if len(location) > 1 else Scenario).model_fields)
        close = difflib.get_close_matches(str(location[-1]).lower(), known, 1)
        hint = f"did you mean {close[0]}?" if close else f"the fields are {', '.join(known)}"
        text = f"unknown field; {hint}"
    elif problem["type"] == "value_error":
        text = str(problem["ctx"]["error"])
    elif problem["type"] == "missing":
        text = "missing"
    else:
        wanted = {"model_type": "should be a set of fields", "tuple_type": "should be a list"}
        text = wanted.get(problem["type"], problem["msg"].removeprefix("Input "))
        text += f", not {problem['input']!r}"
    return f"{flags.get(where, where)}: {text}" if where else text
