"""One table of spellings, which every place that takes a quantity must read alike."""

import itertools
from typing import Annotated

import pytest
import typer
from typer.testing import CliRunner

import uccl_py
from uccl_bench import flags, units
from uccl_bench.errors import UsageError
from uccl_bench.nccl.env import policy_digest
from uccl_bench.scenario.load import load
from uccl_py import _native
from uccl_scheduler import read_topology

# The texts under None must be refused.
SIZES = {
    32768: ["32768", "32K", "32k", "32 KiB", "32Ki", "0x8000", "32_768 B", "32768.000"],
    32000: ["32 kB", "32KB", "32kb", "3.2e4", "032000", "0.032 MB", "32 kbytes"],
    16384: ["16\tKiB", ".015625M", "0.0000152587890625 GiB", "16.0001K", "1638400e-2"],
    None: ["-4K", "4,096", "4.096", "40.5", "64.000", "4 X", "4KK", "4 0 9 6", "0x", "32 kbyt"],
}
RATES = {
    400 * 10**9: ["400G", "400g", "400 Gbit/s", "400Gbps", "400 Gb/s", "0.4T"],
    200 * 10**9: [
        "25 GBps",
        "25GB/s",
        "25 GB",
        "200 GBIT/S",
        "25 gbytes/s",
        "200 Gbits/s",
        "200_000 Mbit/s",
    ],
    2500 * 10**6: ["2.5G", "2500 Mbit", "312.5 MB/s", "2.5e9 bps"],
    None: [
        *("400", "-1G", "G", "400 Gi", "400 GiB/s", "2,5G", "400/s", "400 Gbit/h", "0x10G"),
        *("25 GB/sec", "400GbE", "2.5\N{NO-BREAK SPACE}G"),
    ],
}
TIMES = {
    0.05: ["0.05", ".05s", "50ms", "50 MS", "50000us", "5e-2", "50_000_000 ns"],
    0.09: ["90000 us", "90 milliseconds", "0.09 Second", "0.0015 min", "0.000025 h"],
    None: [
        *("-1", "5m", "0,05", "nan", "inf", ".", "1:30", "5 days", "ms", "1e", "50 ms s"),
        *("0.5 msec", "0.5 \N{MICRO SIGN}s", "0.5\N{NO-BREAK SPACE}ms"),
    ],
}
SCENARIO = "version: 1\nname: a\ntopology: {{{}: '{}'}}\nworkload: {{pattern: incast, size: 1M}}"


@pytest.fixture
def write(tmp_path):
    numbers = itertools.count()

    def write(text):
        path = tmp_path / f"{next(numbers)}.yaml"
        path.write_text(text, "utf-8")
        return path

    return write


def setting(name, text):
    value = _native.settings([f"{name.upper()}={text}"])[name]
    return int(value[:-1]) * {"M": 10**6, "G": 10**9}[value[-1]] if name == "link_rate" else value


def readers_of(write, name, scenario_field):
    """Functions that read a text as a setting, from each source, and as a scenario's field."""

    def variable(text):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(f"UCCL_PY_{name.upper()}", text)
            return setting(name, str(_native.settings([])[name]))

    def config(text):
        return setting(name, uccl_py.read_config(write(f"version: 1\n{name}: '{text}'"))[name])

    def scenario(text):
        path = write(SCENARIO.format(scenario_field, text))
        return getattr(load(path).topology, scenario_field)

    return {
        "keyword": lambda text: setting(name, text),
        "variable": variable,
        "config": config,
        "scenario": scenario,
    }


def topology(write, field):
    content = "version: 1\nracks: [{{hosts: a}}]\n{}: '{}'"
    return lambda text: getattr(read_topology(write(content.format(field, text))), field)


def check(table, readers):
    for expected, spellings in table.items():
        for text, (place, read) in itertools.product(spellings, readers.items()):
            try:
                found = read(text)
            except (ValueError, UsageError, uccl_py.SettingError):
                found = None
            assert found == expected, f"{text!r} in a {place}"


def test_sizes(write):
    def digest(text):
        return policy_digest(write(f"version 1\nallreduce {text} * * ring * *"))

    sizes = {digest(size): size for size in SIZES if size}
    readers = readers_of(write, "chunk_bytes", "buffer")
    readers |= {"flag": units.parse_bytes, "policy": lambda text: sizes.get(digest(text), text)}
    check(SIZES, readers | {"setting of the MTU": lambda text: setting("mtu", text)})


def test_sizes__a_whole_number_with_a_point_opens_in_a_scenario_of_format_1(write):
    assert readers_of(write, "chunk_bytes", "buffer")["scenario"]("65536.000") == 65536


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [("chunk_bytes", "87381.33", 87381), ("keep_registered", "512.000", 512)],
)
def test_sizes__a_number_with_a_point_opens_in_a_config_of_format_1(write, name, text, expected):
    assert readers_of(write, name, "buffer")["config"](text) == expected


def test_rates(write):
    readers = readers_of(write, "link_rate", "rate")
    check(RATES, readers | {"flag": units.parse_rate, "topology": topology(write, "rate")})


def test_times(write):
    app = typer.Typer()

    @app.command()
    def _(wait: Annotated[float, flags.seconds(least=0, most=1, help="")] = 1):
        print(wait)

    def flag(text):
        return float(CliRunner().invoke(app, [f"--wait={text}"]).stdout)

    readers = readers_of(write, "stall_time", "delay")
    check(TIMES, readers | {"flag": flag, "topology": topology(write, "latency")})


@pytest.mark.parametrize(("text", "mib"), [("512", 512), ("8G", 8192), ("1 MB", 1), ("0x10", 16)])
def test_keep_registered__takes_a_size_or_a_number_of_mib(text, mib):
    assert setting("keep_registered", text) == mib
