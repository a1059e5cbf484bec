# Packets that get past admission: each field starts from what the reader expects, and ids name its
# live records. Random bytes would never guess a session id.

from libc.stdint cimport uint32_t

from cext.core.state cimport Peer, State
from fuzzing cimport Input

cdef enum:
    FORGED_BYTES = 16384

# Writes a packet from `peer` to `core` in the FORGED_BYTES of zeros, and returns its length. Sets
# `port` to the one at which it is to arrive.
cdef extern uint32_t forge(
    Input* source, const State* state, const Peer* peer, char* packet, uint32_t* port,
) noexcept nogil
