# The input is changes to a good handle, which is then used. Only the listener's own engine id and
# token may open a flow, and every other attempt must end with a printable reason.

from libc.stdint cimport int64_t, uint8_t
from libc.stdlib cimport free

from cext.base.fault cimport E_HANDLE, FAULT_TEXT_BYTES, OK, Fault
from cext.core.api cimport FLOW_CONNECTING, FLOW_OPEN, Flow, core_accept, core_connect
from cext.core.packet cimport Handle
from fuzzing cimport Input, exact_copy, require, require_text, take
from network cimport ROGUE, TARGET, Host, Net, net_close, net_open, net_run

cdef enum:
    ATTEMPTS_MAX = 4
    PROBES_MAX = 100

cdef Net net


cdef void require_printable(const char* text) noexcept nogil:
    require_text(text, FAULT_TEXT_BYTES)
    while text[0] != 0:
        require(<uint8_t>text[0] >= 32, "a name brings no control character into a message")
        text += 1


cdef void attempt(Input* source) noexcept nogil:
    cdef uint8_t how = take(source, 1)
    cdef Host* host = &net.hosts[TARGET if how & 1 else ROGUE]
    cdef size_t skew = how >> 1 & 7
    cdef char* room = exact_copy(<char*>&host.handle - skew, skew + sizeof(Handle))
    cdef Handle* handle = <Handle*>(room + skew)
    cdef size_t first = take(source, 1) % sizeof(Handle)
    cdef size_t i
    cdef Flow* flow = NULL
    cdef Fault fault
    for i in range(first, min(first + take(source, 1), sizeof(Handle))):
        (<uint8_t*>handle)[i] ^= take(source, 1)
    cdef bint genuine = handle.engine == host.handle.engine and handle.token == host.handle.token
    cdef int code = core_connect(net.hosts[TARGET].core, handle, how, &flow, &fault)
    free(room)
    if code != OK:
        require(code == E_HANDLE, "a bad handle is refused as one")
        require_printable(fault.text)
        return
    net_run(&net, 6)
    for _ in range(PROBES_MAX):
        if flow.state == FLOW_CONNECTING:
            net.now_ns += <int64_t>1000000000
            net_run(&net, 1)
    cdef bint accepted = core_accept(host.core, host.listener) != NULL
    require(genuine or not accepted, "only the right id and token open a flow")
    require(flow.state != FLOW_CONNECTING, "connecting does not go on for ever")
    if flow.state != FLOW_OPEN:
        require_printable(flow.fault.text)


cdef public int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) noexcept nogil:
    cdef Input source = Input(data, size)
    net_open(&net, take(&source, 2))
    for _ in range(ATTEMPTS_MAX):
        if source.left != 0:
            attempt(&source)
    net_close(&net)
    return 0
