# cython: auto_pickle=False
"""The binding between uccl_py and the engine. It is private; uccl_py/_native.pyi describes it."""

# The binding is one extension module, so that it holds one copy of the engine. This file has what
# all its parts use, and includes them at its end. A class that wraps a C struct has that struct's
# name, and keeps it in the field `raw`. All the parts keep these rules:
#
# - While an engine is locked, no Python code runs and the GIL is never taken. So it is safe to lock
#   an engine while holding the GIL, even from a destructor.
# - The GIL guards the binding's own state. A pointer that a waiting thread reads without the GIL
#   changes only with the engine locked too.
# - A flow, listener or communicator refers to its endpoint, which knows them only by address. The
#   garbage collector never clears these references, so the endpoint is always freed last.

cimport cython
from cpython.buffer cimport PyBuffer_Release
from libc.stdint cimport int64_t, uint32_t, uint64_t, uintptr_t
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcpy, memset

from cext.base cimport fault as faults
from cext.base.check cimport check
from cext.base.clock cimport clock_ns
from cext.base.fault cimport OK, Fault, fault_set
from cext.base.list cimport (
    List, ListNode, list_append, list_first, list_insert, list_next, list_pop, list_remove)
from cext.core cimport api as core_api, packet
from cext.core.api cimport GROUP_MAX, NEVER, Core, core_note_event
from cext.engine.engine cimport (
    Engine, engine_lock, engine_quiesce, engine_transmit, engine_unlock, engine_wait)
from cext.engine.registry cimport engine_inherited, engine_note_error

import numbers
import os
import types

cdef enum:
    # A longer timeout means for ever, which keeps deadlines in nanoseconds within 64 bits.
    TIMEOUT_MAX_SECONDS = 1_000_000_000

cdef object errors          # has the exception classes of uccl_py as its attributes
cdef dict exceptions        # those classes, by fault code


def set_exceptions(classes):
    """Takes the exception classes of uccl_py, which calls this once as it is imported."""
    global errors, exceptions
    errors = types.SimpleNamespace(**{each.__name__: each for each in classes})
    exceptions = {
        faults.E_SETTING: errors.SettingError,
        faults.E_USAGE: errors.UsageError,
        faults.E_DEVICE: errors.DeviceError,
        faults.E_MEMORY: MemoryError,
        faults.E_HANDLE: errors.UsageError,
        faults.E_UNREACHABLE: errors.PeerError,
        faults.E_REFUSED: errors.PeerError,
        faults.E_PEER_FAILED: errors.PeerError,
        faults.E_CLOSED: errors.PeerError,
        faults.E_ABORTED: errors.PeerError,
        faults.E_CANCELLED: errors.ClosedError,
        faults.E_TOO_LARGE: errors.TruncationError,
        faults.E_PROTOCOL: errors.PeerError,
        faults.E_MISMATCH: errors.MismatchError,
    }


cdef str text_of(const char* text):
    # Text may come from a peer, or have been cut in the middle of a character.
    return text.decode("utf-8", "replace")


cdef object exception_for(const Fault* fault):
    # This is the one place where a fault becomes an exception. No engine may be locked.
    engine_note_error(fault)
    return exceptions[fault.code](text_of(fault.text))


cdef int raise_if_failed(int code, const Fault* fault) except -1:
    if code != OK:
        raise exception_for(fault)
    return 0


cdef int64_t deadline_after(timeout) except -1:
    if timeout is None:
        return NEVER
    if not (isinstance(timeout, (float, int, numbers.Real)) and timeout >= 0):
        raise errors.UsageError(
            f"timeout must be None or a number of seconds from 0 up, not {timeout!r}")
    if timeout > <double>TIMEOUT_MAX_SECONDS:
        return NEVER
    return clock_ns() + <int64_t>(<double>timeout * 1e9)


cdef inline void transmit_and_unlock(Engine* engine) noexcept nogil:
    engine_transmit(engine)
    engine_unlock(engine)


include "settings.pxi"
include "arrays.pxi"
include "endpoint.pxi"
include "memory.pxi"
include "flow.pxi"
include "cancel.pxi"
include "plan.pxi"
include "comm.pxi"
