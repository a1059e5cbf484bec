# GPUDirect flushes. A NIC's writes to a GPU and its completions to the host take different ways
# through PCIe, so a chunk can be reported before the GPU sees it. An RDMA read of the GPU by the
# same NIC cannot pass those writes. The flusher posts such reads to a QP that is connected to
# itself.
#
# Among several ports, one that is down or has no receiving QP makes no read. Its last write came
# before that began, which is far longer ago than a write takes to cross PCIe.

from libc.stdint cimport uint32_t, uint64_t

from cext.base.fault cimport Fault
from cext.base.threads cimport atomic_get
from cext.core.api cimport Core
from cext.wire.direct.direct_state cimport Direct
from cext.wire.interface cimport Registration, Wire
from cext.wire.verbs.verbs cimport ibv_wc

# Wire.flush
cdef extern int flusher_add(
    Wire* wire, const char* address, const Registration* registration, uint64_t* ticket,
    Fault* fault) noexcept nogil
cdef extern void flusher_on_completion(Direct* direct, Core* core, const ibv_wc* wc) noexcept nogil
# Takes the result of a QP_LOOPBACK or QP_DISCARD. The former QP's completions must all have been
# handled.
cdef extern void flusher_on_command_done(Direct* direct) noexcept nogil
# Posts the flushes that wait, and has the QP created if it is missing or broken, even ahead of the
# first flush. A spare's QP goes with its last pipe. Fails if some flushes can never finish.
cdef extern int flusher_progress(Direct* direct, Core* core, Fault* fault) noexcept nogil
cdef extern void flusher_free(Direct* direct) noexcept nogil


cdef inline bint flusher_has_work(const Direct* direct) noexcept nogil:
    return (
        direct.flusher.flushes.first != NULL or direct.flusher.has_qp
        or atomic_get(&direct.flusher.wanted))
