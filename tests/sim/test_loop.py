"""The pass's rules about acknowledgements (cext/engine/loop.pxd), in both simulators."""

import pytest

from core.harness import FAST, US, Cluster, start
from sim.simulated import MIB, pairs, scenario
from uccl_bench.sim.run import simulate
from uccl_bench.sim.transports import Plugin
from uccl_bench.sim.work import Script


def test_a_polling_host_acknowledges_a_small_message_in_its_next_pass():
    def delivery_ns(poll_ns):
        cluster = Cluster(FAST, poll_ns=poll_ns)
        out, into = cluster.flow()
        receive = into.recv(8)
        cluster.run(10 * FAST.rtt_ns)
        return cluster.finish(out.send(8), receive)

    assert delivery_ns(3 * US) - delivery_ns(0) == pytest.approx(3 * US, abs=10)


def test_a_polling_hosts_reply_carries_its_ack():
    def packets(poll_ns):
        cluster, sent = Cluster(FAST, poll_ns=poll_ns), []
        out, into = cluster.flow()
        reply_out, reply_into = cluster.flow(into.host, out.host)
        receives = [(into.recv(8), reply_into.recv(8)) for _ in range(10)]
        cluster.run(10 * FAST.rtt_ns)
        cluster.net.set_tap(lambda *packet: sent.append(packet))
        for request, reply in receives:
            out.send(8)
            cluster.finish(request)
            reply_out.send(8)
            cluster.finish(reply)
        return len(sent)

    assert packets(3 * US) == 20 < packets(0)


def test_a_long_message_is_acknowledged_at_once():
    cluster = Cluster(FAST, poll_ns=3 * US)
    out, into = cluster.flow()
    before = into.host.counters["acks_held"]
    cluster.finish(*start((out, into), MIB))
    assert into.host.counters["acks_held"] == before


def test_the_simulated_plugin_polls():
    script = Script(sliced=True)
    connection = script.connect(0, 1)
    script.send(connection, 8)
    script.receive(connection, 8)
    waiting, polling = (
        simulate(scenario(pairs(MIB)), name, 1, script).seconds
        for name in ("uccl-py", "uccl-py-plugin")
    )
    assert polling - waiting == pytest.approx(Plugin.poll_ns / 1e9, rel=0.01)
