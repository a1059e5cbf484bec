# What each wire tells the core about itself on real hardware. The simulator reads the same values.

cdef enum:
    UDP_REFILL_NS = 250000
    UDP_JITTER_NS = 1000000
    UDP_BURST_MIN = 4

    UD_PATHS = 32               # 8 would cover four spines only 62% of the time, and 16 do 96%
    UD_CAPACITY = 2016          # with all the locked memory that it asks for
    UD_REFILL_NS = 50000
    UD_JITTER_NS = 200000
