# What shared memory adds to api.pxd. api_mailboxes.pyx implements it.
#
# A peer on this host meets us by a port, as any other does, and is probed by it. Once a wire has
# given it a mailbox (local/mailbox.pxd), frames and chunks go by that. They go back to the ports
# for good if a message has GPU memory at either end, which only a NIC can reach.

from libc.stdint cimport uint32_t, uint64_t

from cext.core.context cimport Core
from cext.core.local.fifo cimport (  # no-cython-lint: part of this interface
    FIFO_BYTES_MIN, Receipt, fifo_at)
from cext.core.local.mailbox cimport MailboxEnds

cdef struct Newcomer:
    # A peer with which a session has been established.
    uint64_t session, remote_session
    uint64_t engine
    const char* name        # lasts until the next call to the core

# Takes the next of them, if Config.has_mailboxes.
cdef extern bint core_next_newcomer(Core* core, Newcomer* newcomer) noexcept nogil
# False if the session is unknown or has a mailbox, or if memory is short. Any id is safe.
cdef extern bint core_open_mailbox(
    Core* core, uint64_t session, const MailboxEnds* ends) noexcept nogil
# The peer has closed its end, so it is given up unless it soon answers by a port.
cdef extern void core_mailbox_hung_up(Core* core, uint64_t session) noexcept nogil

# These take a bounded batch from every mailbox, and put one in. Each says if anything moved.
cdef extern bint core_read_mailboxes(Core* core) noexcept nogil
cdef extern bint core_write_mailboxes(Core* core) noexcept nogil
# Whether core_read_mailboxes would find anything.
cdef extern bint core_has_mail(const Core* core) noexcept nogil
# Whether there are peers, and the ports carry nothing for any of them but probes.
cdef extern bint core_needs_only_mailboxes(const Core* core) noexcept nogil
