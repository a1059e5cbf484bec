# The first rule that a simulated run has broken. Whoever records one here stops the run.

from cext.base.fault cimport Fault

cdef enum:
    RULE_CREDIT = 1         # no chunk is sent beyond the highest grant delivered
    RULE_BYTES = 2          # a buffer gets the bytes of the message that it matched
    RULE_ONCE = 4           # each byte is placed once
    RULE_ALIGNMENT = 8      # each write starts at a multiple of CHUNK_ALIGN
    RULE_BOUNDS = 16        # each write stays inside its buffer
    RULE_LATE_WRITE = 32    # a buffer is not written after its receive is done
    RULE_LATE_READ = 64     # a source is not read after its send is done
    RULE_OUTCOME = 128      # success at either end means that the whole message was placed
    RULE_WIRE = 256         # the core keeps within the wire's limits, and lets its caller sleep
    RULE_MEMORY = 512       # the simulation itself has enough memory
    RULE_INVARIANT = 1024   # every assertion holds; this rule cannot be waived

cdef enum:
    # A core whose deadline has already passed after so many passes in a row would spin for ever.
    OVERDUE_PASSES_MAX = 1000

cdef struct Violations:
    Fault first             # `code` is 0, a rule, or in the cluster simulator a transport's fault
    int waived              # rules that are not enforced


cdef inline bint rule_is_checked(const Violations* violations, int rule) noexcept nogil:
    # Whether a violation of this rule should be recorded now.
    return violations.first.code == 0 and not violations.waived & rule


cdef inline void report_out_of_memory(Violations* violations) noexcept nogil:
    violations.first.code = RULE_MEMORY
