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

    DIRECT_CHUNK_BYTES = 65536  # 1.3 microseconds at 400 Gbit/s
    DIRECT_COPY_BYTES = 16384   # a chunk of plain memory, and so the size of a slot
    DIRECT_PIPES_PER_PEER = 32  # each is one path, and this is the most that the protocol allows
    # On InfiniBand, more pipes to a peer give no more paths. They keep the link busy while the
    # NIC holds one chunk's header back until its payload has been acknowledged.
    DIRECT_PIPES_INFINIBAND = 8
    DIRECT_PIPES_TOTAL = 16384  # each way; beyond the core's shared pool, a peer gets only one
    DIRECT_PIPE_DEPTH = 64      # chunks queued on one pipe; more where a peer has few pipes
    DIRECT_PIPE_CHUNKS = 256    # on all pipes; more if they are small, fewer under a memlock limit
    DIRECT_CAPACITY = 8192      # chunks
    DIRECT_BURST = 2            # chunks in a row on one pipe, which then share a doorbell
    DIRECT_STALL_NS = 20000000  # well beyond both a PFC pause and the time to replace a pipe
    DIRECT_RETRY_EXPONENT = 20  # as in NCCL: the NIC resends after 4096 ns times two to this power
    DIRECT_RETRIES = 7          # as in NCCL, and the most that verbs allows
