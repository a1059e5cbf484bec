import pytest

from core import chaos, packets

SEEDS, BATCH = 1000, 100


@pytest.mark.parametrize("first", range(0, SEEDS, BATCH))
def test_chaos__seeds(first):
    for seed in range(first, first + BATCH):
        chaos.run_seed(seed)


def test_chaos__a_seed_replays_packet_for_packet():
    def traffic(seed):
        run = chaos.Chaos(seed)
        log = packets.record(run.net)
        run.run()
        return [(packet.at_ns, packet.content) for packet in log]

    assert traffic(3) == traffic(3) != traffic(4)


def test_chaos__a_failure_names_its_replay_command(monkeypatch):
    monkeypatch.setattr(chaos, "ENDINGS", set())
    with pytest.raises(AssertionError, match=r"replay: .* -m core\.chaos \d+ --trace"):
        list(map(chaos.run_seed, range(20)))


def test_chaos__two_overdue_senders_do_not_trade_speculative_credit_for_ever():
    assert chaos.run_seed(106802).channels
