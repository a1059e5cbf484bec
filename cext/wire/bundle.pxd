# One wire made of several, each on a port of its own. It has one descriptor to sleep on, registers
# memory with every port, and lives until all its wires have died.
#
# An idle spare is left armed, and looked at only once a millisecond, so it adds nothing to a pass.

from cext.base.fault cimport Fault
from cext.wire.interface cimport Wire

# Whether a spare can take over any chunk, and any number of them, from the wire `first`.
cdef extern bint bundle_can_spare(const Wire* first, const Wire* spare) noexcept nogil
# Takes over the wires, which are of one kind, even if it fails. Its Config has the first one's
# address, and limits that all the striped ones can meet.
cdef extern int bundle_open(
    Wire** wires, int count, int striped, Wire** wire, Fault* fault) noexcept nogil
