"""Config files: the settings, in YAML."""

import os
from pathlib import Path

from uccl_py import _native
from uccl_py._errors import SettingError

VERSION = 1
_PATH_SETTINGS = ("topology", "tuner_policy", "watch_dir", "dump_dir")  # relative to the file


def read_config(path: str | os.PathLike[str]) -> dict[str, str]:
    """Return a config file's settings, checked, as keywords for `Endpoint` or `Communicator`."""
    # Imported only here, because `import uccl_py` must work without pydantic.
    from uccl_parsing import schema, yaml_file

    expected = f"set of settings, such as the lines `version: {VERSION}` and `peer_timeout: 60`"
    try:
        document = yaml_file.read(Path(path), version=VERSION, expected=expected)
    except yaml_file.FileError as error:
        raise SettingError(str(error)) from None

    def refusal(key: str, problem: str) -> SettingError:
        return SettingError(str(document.error(f"{key}{problem}", key)))

    names = _native.setting_names()
    spellings = {
        schema.normalize(prefix + name): name for name in names for prefix in ("", "ucclpy")
    }
    settings: dict[str, str] = {}
    keys: dict[str, str] = {}  # how the file spells each setting
    for key, value in document.fields.items():
        name = spellings.get(schema.normalize(key))
        if name is None:
            hint = schema.suggestion(key.removeprefix("uccl_py_"), names, "settings")
            raise refusal(key, f": unknown setting; {hint}")
        if keys.setdefault(name, key) != key:
            raise refusal(key, f" is the same setting as {keys[name]}; remove one")
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            value = ",".join(value)
        if value is not None and not isinstance(value, str):
            raise refusal(key, " must be one value, or a list of names")
        if value and name in _PATH_SETTINGS:
            value = os.path.abspath(Path(path).parent / os.path.expanduser(value))
        elif value and "\N{NO-BREAK SPACE}" in value:
            raise refusal(key, " has a no-break space; replace it with an ordinary one")
        if value:
            settings[name] = value
    try:
        _native.settings([f"{name.upper()}={value}" for name, value in settings.items()])
    except SettingError as error:
        # The engine names a bad value as an argument, but the user wrote it on a line of the file.
        for name in settings:
            origin = f"the argument for UCCL_PY_{name.upper()} "
            if str(error).startswith(origin):
                raise refusal(keys[name], " " + str(error).removeprefix(origin)) from None
        raise
    return settings
