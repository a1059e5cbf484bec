# The first rule that a run broke. Checkers report here, and the run stops.

from cext.base.fault cimport Fault

cdef enum:
    RULE_CREDIT = 1         # no chunk is sent beyond the highest grant delivered
    RULE_BYTES = 2          # a buffer gets the bytes of the message it matched
    RULE_ONCE = 4           # and each of them once
    RULE_ALIGNMENT = 8      # in pieces that start at multiples of CHUNK_ALIGN
    RULE_BOUNDS = 16        # inside the buffer
    RULE_LATE_WRITE = 32    # and never after the receive is done
    RULE_LATE_READ = 64     # a source is not read after its send is done
    RULE_OUTCOME = 128      # success at either end means that the whole message was placed
    RULE_DRIVER = 256       # packets fit the wire, and the core lets its driver sleep
    RULE_MEMORY = 512       # the simulation itself had enough memory
    RULE_INVARIANT = 1024   # every assertion holds; this rule cannot be waived

cdef struct Verdict:
    Fault breach            # `code` is the rule, or 0
    int waived              # rules that are not enforced


cdef inline bint verdict_wants(const Verdict* verdict, int rule) noexcept nogil:
    return verdict.breach.code == 0 and not verdict.waived & rule


cdef inline void verdict_out_of_memory(Verdict* verdict) noexcept nogil:
    verdict.breach.code = RULE_MEMORY
