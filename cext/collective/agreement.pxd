# How ranks find out that they made different calls.
#
# Each rank sends its signature to the next. If any two differ then two neighbours do, and the
# failure spreads from there. That is enough for a collective in which every result needs data from
# every rank, because ranks that disagree use different tags and so never finish.
#
# Other collectives also run a dissemination barrier, beside their data: in round k a rank sends its
# signature to the one 2**k ahead, once it has received that of the one 2**(k - 1) behind. So none
# finishes unless all agree. A rank with plain bytes adopts the first element type that it receives,
# and passes that on.
#
# Where every rank sends to every other, as in an all-to-all, those rounds would take longer than
# small blocks do. There each CTS carries a note of its rank's element type, so every rank sees all
# of them. The rounds then run only if two notes differ, to find the names for the error.

from cext.collective.comm_state cimport Call
from cext.core.api cimport Core

# Starts to compare the call's signature with the other ranks'.
cdef extern bint agreement_start(Core* core, Call* call) noexcept nogil
