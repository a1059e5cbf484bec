# What each wire tells the core about itself on real hardware. Config, in cext/core/context.pxd,
# says what the core does with each value. The simulator reads the same values.

cdef enum:
    # The kernel's network stack, and the thread that reads a socket, both wait for a CPU.
    UDP_REFILL_NS = 250000
    UDP_JITTER_NS = 1000000
    UDP_BURST_MIN = 4           # chunks; even unsegmented, sends in a row find the socket in cache

    UD_PATHS = 64               # four for each of 16 core switches; fewer load links unevenly
    UD_CAPACITY = 2016          # packets: all the receive slots but a batch, given enough memory
    # Completions are polled, so these are far shorter. `direct` uses them too.
    UD_REFILL_NS = 50000
    UD_JITTER_NS = 20000

    # A chunk from registered to registered memory never passes through the wire's own buffers. Any
    # other chunk does, at one end or both, so it must fit in a slot.
    DIRECT_CHUNK_BYTES = 65536  # 1.3 microseconds at 400 Gbit/s
    DIRECT_COPY_BYTES = 16384   # the payload of a slot; it keeps all the slots under 100 MiB

    # Every chunk takes a send slot until the peer's NIC has acknowledged it, and a receive slot of
    # the SRQ until its host has read it. A host that is 1 ms late at 800 Gbit/s has 1,526 chunks
    # waiting for it. A memlock limit can reduce the slots, and the capacity with them.
    DIRECT_SEND_SLOTS = 2048    # Config.pipe_chunks
    DIRECT_RECV_SLOTS = 4096    # covers a late sender and a late receiver together
    # Config.pipe_capacity. It may exceed the slots, because much of the credit is on its way to
    # senders, and because a full SRQ loses nothing: the receiving NIC answers "receiver not ready"
    # (RNR), and the sending NIC tries again after a wait, for as long as it takes.
    DIRECT_CAPACITY_PER_SLOT = 2
    DIRECT_CAPACITY = DIRECT_CAPACITY_PER_SLOT * DIRECT_RECV_SLOTS
    # That wait is NCCL's. Retries need no credit, so a shorter one could flood the host's link.
    DIRECT_RNR_TIMER = 12       # as ibv_qp_attr.min_rnr_timer encodes it
    DIRECT_RNR_NS = 640000      # what that code means

    DIRECT_PIPES_PER_PEER = 32  # each is one path, and this is the most that the protocol allows
    # On InfiniBand, more pipes to a peer give no more paths. They keep the link busy while the
    # NIC holds one chunk's header back until its payload has been acknowledged.
    DIRECT_PIPES_INFINIBAND = 8
    DIRECT_PIPES_TOTAL = 16384  # each way; beyond the core's shared pool, a peer gets only one
    # One peer's pipes can hold all the send slots between them, within these bounds on each.
    DIRECT_PIPE_DEPTH = 64      # chunks
    DIRECT_PIPE_DEPTH_MAX = 256     # chunks; on mlx5, such a send queue locks 128 KiB
    DIRECT_STALL_NS = 20000000  # well beyond both a PFC pause and the time to replace a pipe
    DIRECT_RETRY_EXPONENT = 20  # as in NCCL: the NIC resends after 4096 ns times two to this power
    DIRECT_RETRIES = 7          # as in NCCL, and the most that verbs allows

cdef enum:
    # The most spare ports that an engine opens.
    SPARES_MAX = 2
    DIRECT_SPARES_MAX = 1       # each locks its own buffers, and registers all memory again
