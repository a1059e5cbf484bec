# The commands with which the core has a wire make and destroy the QPs of its pipes.

from libc.stdint cimport uint32_t, uint64_t

from cext.core.packet cimport Address, QpInfo

cdef enum:
    QP_CREATE = 1       # make a sending QP; report it and its QpInfo
    QP_ACCEPT = 2       # make a receiving QP, connected to `remote`; report it and its QpInfo
    QP_CONNECT = 3      # connect the sending QP to `remote`
    QP_DESTROY = 4      # once this is reported done, the QP touches no memory

cdef enum:
    FLOW_LABEL_MAX = 16383  # flow labels from 1 to this give distinct UDP source ports

cdef struct QpCommand:
    int kind
    uint64_t pipe       # never used again, so it also tells generations apart
    void* qp            # the wire's state, as it reported it; NULL for QP_CREATE and QP_ACCEPT
    Address address     # the peer's
    QpInfo remote
    uint32_t flow_label  # the same at both ends
    bint first          # it is the peer's first pipe in its direction, so traffic may be waiting
