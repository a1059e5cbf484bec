"""Which paths the monitor calls slow, given made-up delays."""

import random
from pathlib import Path

import pytest

from support import extension

pytestmark = extension.needs_build
US = 1000
PATHS, ONE_SPINE = 32, [*range(0, 32, 4)]
LOOKS_PER_SECOND = 10


@pytest.fixture(params=range(5))
def seconds(request):
    """Makes so many seconds of looks. Paths carry 8 chunks in about 100 us, unless `odd` says."""
    rng = random.Random(request.param)

    def look(odd):
        each = [odd.get(path, (8, 100 * US)) for path in range(PATHS)]
        return [(chunks, delay and int(delay * rng.uniform(0.5, 1.5))) for chunks, delay in each]

    return lambda count, odd: [[look(odd) for _ in range(LOOKS_PER_SECOND)] for _ in range(count)]


def judge(looks, base_rtt_ns=10 * US):
    return extension.load(Path(__file__).with_name("path_looks.pyx")).judge(looks, base_rtt_ns)


def test_slow_spine__is_named_with_both_delays(seconds):
    slow, delay_ns, others_ns = judge(seconds(20, dict.fromkeys(ONE_SPINE, (2, 400 * US))))
    assert slow == ONE_SPINE
    assert (delay_ns, others_ns) == pytest.approx((400 * US, 100 * US), rel=0.05)


def test_quarantined_paths__are_slow(seconds):
    assert judge(seconds(3, dict.fromkeys(ONE_SPINE, (0, None))))[0] == ONE_SPINE


@pytest.mark.parametrize(
    ("odd", "base_rtt_ns"),
    [
        pytest.param(dict.fromkeys(ONE_SPINE, (2, 100 * US)), 10 * US, id="little used"),
        pytest.param(dict.fromkeys(ONE_SPINE, (16, 400 * US)), 10 * US, id="favoured"),
        pytest.param(dict.fromkeys(range(PATHS), (2, 4000 * US)), 10 * US, id="a shared queue"),
        pytest.param(dict.fromkeys(ONE_SPINE, (2, 400 * US)), 1000 * US, id="within a round trip"),
    ],
)
def test_healthy_paths__are_not_slow(seconds, odd, base_rtt_ns):
    assert judge(seconds(20, odd), base_rtt_ns)[:2] == ([], 0)


def test_mended_spine__is_forgotten(seconds):
    looks = seconds(20, dict.fromkeys(ONE_SPINE, (2, 400 * US))) + seconds(20, {})
    assert judge(looks)[0] == []
