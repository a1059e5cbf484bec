# One pass of a core over a wire. The engine and every simulator make their passes with this code.
#
# It has no clock, lock or thread: the caller calls core_advance, and decides when the next pass is.
# `fault` says why the wire has died. Once it is set, the wire is not called again.

from libc.stdint cimport uint64_t

from cext.base.fault cimport OK, Fault
from cext.core.api cimport (
    Core, core_ack_can_wait, core_dispatch, core_expire, core_fail, core_has_control,
    core_run_deferred)
from cext.core.mailbox_api cimport core_read_mailboxes, core_write_mailboxes
from cext.wire.interface cimport Wire

cdef struct Pass:
    bint received           # the wire had something to report
    bint busy               # anything was received, sent or run, so another pass may find more
    bint ack_held           # an ACK waits for the next pass, or for loop_transmit


cdef inline bint wire_was_busy(Core* core, int count, const Fault* fault) noexcept nogil:
    # Takes what a wire's receive or transmit returned. A wire that has died ends every flow.
    if count < 0:
        core_fail(core, fault)
    return count != 0


cdef inline bint receive_batch(Core* core, Wire* wire, Fault* fault) noexcept nogil:
    return fault.code == OK and wire_was_busy(core, wire.receive(wire, core, fault), fault)


cdef inline bint receive_with_mail(Core* core, Wire* wire, Fault* fault) noexcept nogil:
    cdef bint received = core.now_ns >= wire.resting_until_ns and receive_batch(core, wire, fault)
    return core_read_mailboxes(core) or received


cdef inline bint send_packets(Core* core, Wire* wire, Fault* fault) noexcept nogil:
    return fault.code == OK and wire_was_busy(core, wire.transmit(wire, core, fault), fault)


cdef inline bint send_batch(Core* core, Wire* wire, Fault* fault) noexcept nogil:
    if core.mailboxes.first != NULL and core_write_mailboxes(core):
        send_packets(core, wire, fault)
        return True
    return send_packets(core, wire, fault)


cdef inline bint loop_transmit(Core* core, Wire* wire, Fault* fault) noexcept nogil:
    # Runs the queued callbacks, sends one batch of packets, and says whether it sent any.
    core_dispatch(core)
    return send_batch(core, wire, fault)


cdef inline bint loop_control_first(Core* core, Wire* wire, Fault* fault) noexcept nogil:
    # A caller that makes progress does this before each pass. The peer may be waiting for a control
    # packet that the caller has queued, so that must not wait until all arrivals have been handled.
    return core_has_control(core) and loop_transmit(core, wire, fault)


cdef inline Pass loop_pass(Core* core, Wire* wire, bint polling, Fault* fault) noexcept nogil:
    # `polling` promises that another pass follows shortly. If such a pass completes a small
    # message, it holds the ACK back, so that the caller's reply can carry it.
    cdef uint64_t events = core.events
    cdef Pass result
    result.received = (
        receive_batch(core, wire, fault) if core.mailboxes.first == NULL
        else receive_with_mail(core, wire, fault))
    core_expire(core)
    core_dispatch(core)
    result.ack_held = polling and core.events != events and core_ack_can_wait(core)
    cdef bint sent = not result.ack_held and send_batch(core, wire, fault)
    result.busy = core_run_deferred(core) or sent or result.received
    return result
