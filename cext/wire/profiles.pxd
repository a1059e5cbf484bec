# What each wire tells the core about itself on real hardware. The simulator reads the same values.

cdef enum:
    UDP_REFILL_NS = 250000
    UDP_JITTER_NS = 1000000
    UDP_BURST_MIN = 4

    UD_PATHS = 64               # four for each of 16 cores; fewer leave links unevenly loaded
    UD_CAPACITY = 2016          # with all the locked memory that it asks for
    UD_REFILL_NS = 50000
    UD_JITTER_NS = 20000

    # `direct` sends its datagrams as `ud` does, so the figures above apply to it too.
    DIRECT_CHUNK_BYTES = 65536  # 1.3 microseconds at 400 Gbit/s
    DIRECT_PIPES_PER_PEER = 32
    DIRECT_PIPES_INFINIBAND = 8
    DIRECT_PIPES_TOTAL = 1024
    DIRECT_PIPE_DEPTH = 32      # more where a peer has few pipes
    DIRECT_PIPE_CHUNKS = 256    # more if they are smaller; fewer under a memlock limit
    DIRECT_CAPACITY = DIRECT_PIPE_CHUNKS
    DIRECT_BURST = 2
    DIRECT_STALL_NS = 20000000
    DIRECT_RETRY_EXPONENT = 20  # as in NCCL: the NIC resends after 4096 ns times two to this power
    DIRECT_RETRIES = 7
