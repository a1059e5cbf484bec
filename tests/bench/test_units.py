import pytest

from uccl_bench import units


@pytest.mark.parametrize(
    ("parse", "spellings", "value"),
    [
        (units.parse_bytes, ["128K", "128k", "128 KiB", "128Ki", "131072", "131_072 B"], 2**17),
        (units.parse_bytes, ["2 MB", "2mb", "2000 kB", "2e6", " 2000000 B "], 2_000_000),
        (units.parse_bytes, ["0.5M", ".5 MiB", "512\tKiB"], 2**19),
        (units.parse_rate, ["200 Mbit/s", "200mbit", "200Mbps", "200 Mb/s", "0.2G"], 2 * 10**8),
        (units.parse_rate, ["25 MB/s", "25 MBps"], 2 * 10**8),
        (units.parse_rate, ["100G", "100 Gbit/s"], 10**11),
        (units.parse_seconds, ["200ms", "0.2 s", "0.2", "200000 us"], 0.2),
        (units.parse_share, ["25%", "25 %", "0.25", "1/4", ".25", "25e-2"], 0.25),
    ],
)
def test_parse__spellings_agree(parse, spellings, value):
    assert [parse(text) for text in spellings] == [value] * len(spellings)


@pytest.mark.parametrize(
    "parse", [units.parse_bytes, units.parse_rate, units.parse_seconds, units.parse_share]
)
@pytest.mark.parametrize("text", ["", "-1M", "1,5M", "1.2.3", "fast", "nan", "5 parsecs", True])
def test_parse__nonsense_gets_an_example(parse, text):
    with pytest.raises(ValueError, match="write it like"):
        parse(text)


def test_parse__ambiguous_numbers_are_refused():
    with pytest.raises(ValueError, match="not a rate"):
        units.parse_rate("200")
    with pytest.raises(ValueError, match="not a size"):
        units.parse_bytes("131.072")


def test_format__picks_the_unit():
    assert [units.format_bytes(n) for n in (0, 2**24, 2_000_000, 1001)] == [
        "0 B",
        "16 MiB",
        "2 MB",
        "1001 B",
    ]
    assert units.format_rate(2e8) == "200 Mbit/s"
    assert [units.format_seconds(s) for s in (176e-6, 0.6743, 4.05)] == [
        "176 us",
        "674 ms",
        "4.05 s",
    ]
