"""Stands in for all_reduce_perf on four ranks and two nodes. It asks the real tuner, as NCCL does.

FAKE_PERF lists the faults to inject, such as "ring-ll=hang tree-ll=wrong 4qp=crash".
"""

import os
import sys
import time

SIZES = [1024 * 16**power for power in range(5)]
# Microseconds of latency, and bytes per microsecond. NCCL's own choice is always ring-simple.
MODEL = {
    "ring-simple": (100, 20_000),
    "ring-ll": (99, 5_000),
    "tree-simple": (120, 15_000),
    "tree-ll": (50, 2_000),
}
HEADER = """\
# nccl-tests version 2.19.6 nccl-headers=23007 nccl-library=23007
# Collective test starting: all_reduce_perf
# nThread 1 nGpus 1 minBytes 1024 maxBytes 67108864 step: 16(factor) warmup iters: 1 iters: 20 \
agg iters: 1 validation: 1 graph: 0 unalign: 0
#
# Using devices
#  Rank  0 Group  0 Pid   4100 on      node1 device  0 [0000:18:00] GPU
#  Rank  1 Group  0 Pid   4101 on      node1 device  1 [0000:2a:00] GPU
#  Rank  2 Group  0 Pid   5200 on      node2 device  0 [0000:18:00] GPU
#  Rank  3 Group  0 Pid   5201 on      node2 device  1 [0000:2a:00] GPU
#
#                                                              out-of-place                       \
in-place
#       size         count      type   redop    root     time   algbw   busbw  #wrong     time   \
algbw   busbw  #wrong
#        (B)    (elements)                               (us)  (GB/s)  (GB/s)             (us)  \
(GB/s)  (GB/s)
"""


def row(size, time_us, wrong=0):
    half = f"  {time_us:7.2f}  {size / time_us / 1e3:6.2f}  {size / time_us / 667:6.2f}  {wrong:6}"
    return f"{size:12}  {size // 4:12}     float     sum      -1{half}{half}\n"


def footer(errors=0):
    outcome = "FAILED" if errors else "OK"
    return f"# Out of bounds values : {errors} {outcome}\n# Avg bus bandwidth    : 9.5 \n#\n"


def text(times_us):
    return HEADER + "".join(row(size, time_us) for size, time_us in times_us.items()) + footer()


def log(message):
    if os.environ.get("NCCL_DEBUG") == "INFO":
        print(f"node1:4100:4177 [0] NCCL INFO {message}", flush=True)


def main():
    sys.path.insert(0, os.path.dirname(os.path.dirname(__file__)))
    from nccl.tuner_calls import CELLS, Tuner

    faults = dict(word.split("=") for word in os.environ.get("FAKE_PERF", "").split())
    network = faults.get("network") or os.environ.get("NCCL_NET", "IB")
    pairs = os.environ.get("NCCL_IB_QPS_PER_CONNECTION")
    library = os.environ.get("NCCL_TUNER_PLUGIN", "none")
    tuner = Tuner(library, ranks=4) if library != "none" else None
    costs = [-1 if "-".join(c) not in MODEL else 2 - (c == ("ring", "simple")) for c in CELLS]
    speed = 1.5 if network == "UCCLpy" else {"4": 1.2, "16": 1.1}.get(pairs, 1)
    print(HEADER, end="")
    log(f"Using network {network}")
    if pairs:
        log(f"NCCL_IB_QPS_PER_CONNECTION set by environment to {pairs}.")
    if "nodes" not in faults:
        log(f"Channel 00/0 : 1[1] -> 2[0] [send] via NET/{network}/0/GDRDMA")
    for size in SIZES:
        choice = "-".join(tuner.choose("allreduce", size, costs)[:2]) if tuner else "ring-simple"
        latency, rate = MODEL[choice]
        fault = faults.get(choice) or faults.get(f"{pairs}qp") or faults.get(network)
        line = row(size, latency + size / rate / speed, 3 * (fault == "wrong" and size > 1024))
        print(line[:52], end="", flush=True)
        while tuner and tuner.log:
            log(tuner.log.pop(0))
        if size > 1024 and fault == "hang":
            time.sleep(120)
        if size > 1024 and fault == "crash":
            print("\nnode1:4100:4177 [0] net.cc:1 NCCL WARN Got completion with error 12")
            sys.exit(3)
        print(line[52:], end="")
    print(footer())


if __name__ == "__main__":
    main()
