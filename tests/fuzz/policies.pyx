# The input is a tuner policy. Its rules must be sound, and the same with a comment added.

from libc.stdint cimport uint8_t, uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from cext.base.fault cimport E_SETTING, FAULT_TEXT_BYTES, OK, Fault
from cext.nccl.tuner.policy cimport ANY, RULES_MAX, Policy, Rule, policy_parse
from fuzzing cimport require, require_text

cdef Policy policy


cdef void check(const Rule* rule) noexcept nogil:
    require(
        rule.bytes.least <= rule.bytes.most and rule.ranks.least <= rule.ranks.most
        and rule.nodes.least <= rule.nodes.most, "a range is not empty")
    require(
        ANY <= rule.collective < 8 and ANY <= rule.algorithm < 8 and ANY <= rule.protocol < 3
        and 0 <= rule.channels <= 256, "a rule holds numbers that NCCL knows")


cdef public int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) noexcept nogil:
    cdef Fault fault
    cdef int i
    cdef int code = policy_parse(<const char*>data, size, "input", &policy, &fault)
    if code != OK:
        require(code == E_SETTING, "a bad policy is refused as one")
        require_text(fault.text, FAULT_TEXT_BYTES)
        return 0
    require(0 <= policy.count <= RULES_MAX and policy.digest != 0, "a policy is whole")
    for i in range(policy.count):
        check(&policy.rules[i])
    cdef uint64_t digest = policy.digest
    cdef char* longer = <char*>memcpy(malloc(size + 4), data, size)
    memcpy(longer + size, "\n# x", 4)
    code = policy_parse(longer, size + 4, "input", &policy, &fault)
    require(code == OK and policy.digest == digest, "a comment changes nothing")
    free(longer)
    return 0
