"""Config files: the settings, in YAML."""

import os
from pathlib import Path

from uccl_py import _native
from uccl_py._errors import SettingError

VERSION = 1
_PATHS = ("topology", "tuner_policy", "watch_dir", "dump_dir")


def read_config(path: str | os.PathLike[str]) -> dict[str, str]:
    """Return a config file's settings, checked, as keywords for `Endpoint` or `Communicator`."""
    from uccl_scheduler import _fields, _yaml

    expected = f"set of settings, such as the lines `version: {VERSION}` and `peer_timeout: 60`"
    try:
        document = _yaml.read(Path(path), version=VERSION, expected=expected)
    except _yaml.FileError as error:
        raise SettingError(str(error)) from None

    def refusal(key: str, problem: str) -> SettingError:
        return SettingError(str(document.error(f"{key}{problem}", key)))

    names = _native.setting_names()
    spellings = {_fields.word(prefix + name): name for name in names for prefix in ("", "ucclpy")}
    settings: dict[str, str] = {}
    keys: dict[str, str] = {}
    for key, value in document.fields.items():
        name = spellings.get(_fields.word(key))
        if name is None:
            hint = _fields.suggestion(key.removeprefix("uccl_py_"), names, "settings")
            raise refusal(key, f": unknown setting; {hint}")
        if keys.setdefault(name, key) != key:
            raise refusal(key, f" is the same setting as {keys[name]}; remove one")
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            value = ",".join(value)
        if value is not None and not isinstance(value, str):
            raise refusal(key, " must be one value, or a list of names")
        if value and name in _PATHS:
            value = os.path.abspath(Path(path).parent / os.path.expanduser(value))
        elif value:
            value = value.replace("\N{NO-BREAK SPACE}", " ")
        if value:
            settings[name] = value
    try:
        _native.settings([f"{name.upper()}={value}" for name, value in settings.items()])
    except SettingError as error:
        for name in settings:
            origin = f"the argument for UCCL_PY_{name.upper()} "
            if str(error).startswith(origin):
                raise refusal(keys[name], " " + str(error).removeprefix(origin)) from None
        raise
    return settings
