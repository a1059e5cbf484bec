from cext.base.fault cimport fault_set
from cext.sim.violation cimport RULE_INVARIANT

# An assertion does not say which core it is in, so one variable serves the whole process.
cdef const char* first_failed


cdef public bint checks_enabled() noexcept nogil:
    return True


cdef public void check_failed(const char* invariant) noexcept nogil:
    global first_failed
    if first_failed == NULL:
        first_failed = invariant


cdef public void assertions_collect(Violations* violations) noexcept nogil:
    global first_failed
    # This replaces any other violation of the same step, which is likely to be its consequence.
    if first_failed != NULL and violations.first.code != RULE_INVARIANT:
        fault_set(&violations.first, RULE_INVARIANT, "%s", first_failed)
    first_failed = NULL
