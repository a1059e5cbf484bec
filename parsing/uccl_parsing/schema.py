"""Checking a document's fields against a model, with errors that name the line and the fix."""

import difflib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from uccl_parsing import units
from uccl_parsing.yaml_file import Document, FileError, fold_key

_PROBLEMS_SHOWN = 10

Model = TypeVar("Model", bound=BaseModel)


def normalize(value: object) -> object:
    """Makes one word, allreduce, of spellings such as All-Reduce and all_reduce."""
    return "".join(filter(str.isalnum, value.lower())) if isinstance(value, str) else value


def not_boolean(value: object) -> object:
    """Refuses true and false, which pydantic would read as the numbers 1 and 0."""
    if isinstance(value, bool) or normalize(value) in ("true", "false", "yes", "no", "on", "off"):
        raise ValueError(f"expected a number, not {str(value).lower()}")
    return value


def _one_line(value: object) -> object:
    name = " ".join(value.split()) if isinstance(value, str) else value
    if isinstance(name, str) and not name.isprintable():
        raise ValueError(f"{name!r:.80} holds a character that cannot be printed; remove it")
    return name


Bytes = Annotated[int, BeforeValidator(units.parse_bytes)]
Rate = Annotated[int, BeforeValidator(units.parse_rate)]
Seconds = Annotated[float, BeforeValidator(units.parse_seconds)]
Share = Annotated[float, BeforeValidator(units.parse_share)]
Count = Annotated[int, BeforeValidator(not_boolean), Field(ge=1)]
Index = Annotated[int, BeforeValidator(not_boolean), Field(ge=0)]
Name = Annotated[str, BeforeValidator(_one_line), Field(min_length=1, max_length=255)]


@dataclass
class _Unknown:
    """Replaces the value of an unknown key, so that its error can list the known keys."""

    known: list[str]


class Section(BaseModel):
    """A set of fields. Keys may be in any case, with hyphens or spaces; an empty one is unset."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _fold_keys(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        names = [field.alias or name for name, field in cls.model_fields.items()]
        known = {normalize(name): name for name in names}
        fields: dict[str, object] = {}
        for key, value in given.items():
            name = known.get(normalize(key))
            if name is None:
                fields[fold_key(key)] = _Unknown(names)
            elif name in fields:
                raise ValueError(f"{name} is given twice")
            elif value is not None:
                fields[name] = value
        return fields


def suggestion(typed: str, known: Collection[str], plural: str = "fields") -> str:
    folded = {name.lower(): name for name in known}
    close = difflib.get_close_matches(typed.lower(), folded, 1)
    return f"did you mean {folded[close[0]]}?" if close else f"the {plural} are {', '.join(known)}"


def validate(
    model: type[Model], document: Document, flags: Mapping[str, str] | None = None
) -> Model:
    """Makes the model of a document, or raises a FileError that lists what is wrong.

    `flags` maps a field that the command line gave, such as "topology.rate", to its flag.
    """
    try:
        return model.model_validate(document.fields)
    except ValidationError as error:
        found = error.errors()
    # A list whose items are wrong is also reported as too short.
    found = [problem for problem in found if problem["type"] != "too_short"] or found
    problems = [_explain(problem, document, flags or {}) for problem in found]
    if len(problems) > _PROBLEMS_SHOWN:
        problems[_PROBLEMS_SHOWN:] = [f"and {len(problems) - _PROBLEMS_SHOWN} more"]
    separator = "\n  " if len(problems) > 1 else " "
    raise FileError(f"{document.label}:{separator}{separator.join(problems)}")


def _explain(problem: Mapping[str, Any], document: Document, flags: Mapping[str, str]) -> str:
    location = problem["loc"]
    where = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in location).lstrip(".")
    if isinstance(problem["input"], _Unknown):
        text = f"unknown field; {suggestion(location[-1], problem['input'].known)}"
    elif problem["type"] == "value_error":
        text = str(problem["ctx"]["error"])
    elif problem["type"] == "missing":
        text = "missing"
    else:
        wanted = {"model_type": "should be a set of fields", "tuple_type": "should be a list"}
        text = wanted.get(problem["type"], problem["msg"].removeprefix("Input "))
        text += f", not {problem['input']!r:.80}"
    if where in flags:
        return f"{flags[where]}: {text}"
    line = document.line(*location)
    return ": ".join(filter(None, [f"line {line}" if line else "", where, text]))
