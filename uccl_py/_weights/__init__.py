"""Weights from trainers to workers, over `Endpoint`. docs/weights.md gives the user's view.

A worker asks each publisher for the layout of one version, and plans a *stripe* for each: the
regions that it will take from that publisher, packed into *pieces*. Workers with the same stripe
form chains, which its publisher keeps track of, and each passes the pieces on as they arrive.

Three rules keep a pull from mixing versions.

1. A publisher sends only bytes of the version that was asked for. `withdraw` stops its sends
   before it returns. In case that is forgotten, it compares each copy that it is about to send
   with checksums from the time of `publish`.
2. A worker relays only pieces that have arrived, and only until its own pull returns. So neither
   its next pull nor anything else that it does to its tensors can reach another worker.
3. A message's tag is its piece's number, on a channel that serves one stripe of one version.

A model may have 100,000 tensors, so what is kept for each is few objects, and plain tuples where
possible, which the garbage collector soon stops looking at.

These modules do no I/O, and the simulator uses the last three as they are:

- `boxes` is the arithmetic of rectangular regions.
- `arrays` reads and writes them in NumPy, PyTorch and CuPy arrays.
- `shards` turns what the caller passes into parts of whole tensors.
- `wish` checks what a pull asks for, and makes its new tensors.
- `packing` moves a piece between parts and a buffer.
- `checksums` notices that a published part has changed.
- `layout` is what a publisher tells workers about its tensors.
- `plan` decides what a worker takes from which publisher, and in what pieces.
- `chains` decides whom it takes them from.

These run on the thread of a `node`, and talk over a `channel`:

- `publication` is one published version, and `publisher` serves it.
- `landing` is where a stripe's pieces arrive, and `stripe` fetches and relays them.
- `pull` is one pull from start to end, and `subscriber` the calls that make one.
"""
