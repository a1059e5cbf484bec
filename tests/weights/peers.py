"""Every peer of `lab weights` delivers. Ray is slow to start, so `make test-weights` runs this."""

from bench.command import bench_json


def test_compare__every_peer_delivers(tmp_path):
    small = "--seeds", 1, "--size", "2M", "--hosts", 4, "-T", 60
    document, _ = bench_json(tmp_path, "lab", "weights", *small, "--compare")
    runs = [(run["transport"], run["error"], run["wrong"]) for run in document["runs"]]
    assert runs == [(name, None, 0) for name in ("uccl-py", "gloo", "ray", "nixl")]
