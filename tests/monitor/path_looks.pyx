# Gives the monitor's rule for slow paths made-up looks at one peer.

from libc.string cimport memset

from cext.core.stats cimport PeerStats
from cext.monitor.slow_paths cimport SlowPaths, slow_paths_judge, slow_paths_look


def judge(seconds, base_rtt_ns):
    """Each second is a list of looks, and each look gives every path's new chunks and delay.

    A delay of None is a quarantine. Returns the slow paths, their delay, and that of the others.
    """
    cdef SlowPaths paths
    cdef PeerStats peer
    memset(&paths, 0, sizeof(paths))
    memset(&peer, 0, sizeof(peer))
    peer.base_rtt_ns = base_rtt_ns
    for looks in seconds:
        for look in looks:
            for i, (chunks, delay_ns) in enumerate(look):
                peer.paths[i].chunks += chunks
                peer.paths[i].delay_ns = delay_ns or 0
                peer.paths[i].quarantined = delay_ns is None
            slow_paths_look(&paths, &peer)
        slow_paths_judge(&paths, 10**9)
    slow = [i for i in range(64) if <object>paths.slow >> i & 1]
    return slow, paths.slow_delay_ns, paths.usual_delay_ns
