from libc.errno cimport errno
from libc.stdint cimport UINT64_MAX
from libc.stdio cimport FILE, fclose, ferror, fopen, fread
from libc.stdlib cimport free, malloc, strtoull
from libc.string cimport memchr, memcmp, strcspn, strerror, strncmp, strspn

from cext.base.fault cimport E_MEMORY, E_SETTING, OK, fault_set
from cext.base.quantity cimport quantity_bytes
from cext.nccl.abi cimport (
    MAXCHANNELS, NCCL_ALGO_NVLS, NCCL_ALGO_PAT, NCCL_ALGO_RING, NCCL_ALGO_TREE, NCCL_PROTO_LL,
    NCCL_PROTO_LL128, ncclFuncAllGather, ncclFuncAllReduce, ncclFuncReduceScatter)

cdef enum:
    LINE_BYTES = 256        # the most that a line may hold before its comment

cdef struct Line:
    const char* name        # of the file
    int number
    Fault* fault
    const char* rest        # what has not been read
    const char* column      # the start of the column that is being read
    char text[LINE_BYTES]   # in lower case, without its comment, and with one space between words


cdef int fail_column(Line* line, const char* column, const char* expected) noexcept nogil:
    cdef int length = strcspn(line.column, " ")
    if length == 0:
        return fault_set(
            line.fault, E_SETTING,
            "%.200s line %d: %s is missing; a rule is: collective bytes ranks nodes algorithm "
            "protocol channels", line.name, line.number, column)
    return fault_set(
        line.fault, E_SETTING, "%.200s line %d: %s is '%.*s', but must be %s", line.name,
        line.number, column, min(length, 40), line.column, expected)


cdef int fail_line(Line* line, const char* problem) noexcept nogil:
    return fault_set(line.fault, E_SETTING, "%.200s line %d: %s", line.name, line.number, problem)


cdef inline void start_column(Line* line) noexcept nogil:
    line.rest += strspn(line.rest, " ")
    line.column = line.rest


cdef int take_word(Line* line, const char* words) noexcept nogil:
    # If the next word is in a list such as "a b", moves past it and returns its position there.
    # Otherwise returns -1.
    cdef size_t length = strcspn(line.rest, " ")
    cdef int index = 0
    while words[0] != 0:
        if strcspn(words, " ") == length and strncmp(words, line.rest, length) == 0:
            line.rest += length
            return index
        words += strcspn(words, " ")
        words += strspn(words, " ")
        index += 1
    return -1


cdef bint take_wildcard(Line* line) noexcept nogil:
    # Starts the next column, and moves past it if it is `*`.
    start_column(line)
    return take_word(line, "*") >= 0


cdef bint take_name(Line* line, const char* names, int* found) noexcept nogil:
    # `names` is in the order of NCCL's numbers for them.
    found[0] = ANY
    if take_wildcard(line):
        return True
    found[0] = take_word(line, names)
    return found[0] >= 0


cdef bint take_number(Line* line, bint is_size, uint64_t* number) noexcept nogil:
    cdef int digits = strspn(line.rest, "0123456789")
    if is_size:
        number[0] = quantity_bytes(&line.rest)
    else:
        number[0] = strtoull(line.rest, NULL, 10) if digits != 0 else UINT64_MAX
        line.rest += digits
    return number[0] != UINT64_MAX


cdef inline bint column_ends(const Line* line) noexcept nogil:
    return line.rest[0] == c' ' or line.rest[0] == 0


cdef bint take_range(Line* line, bint is_size, Range* values) noexcept nogil:
    values.least = 0
    values.most = UINT64_MAX
    if take_wildcard(line):
        return True
    if not take_number(line, is_size, &values.least):
        return False
    if line.rest[0] != c'-':
        values.most = values.least
        return column_ends(line)
    line.rest += 1
    return column_ends(line) or (
        take_number(line, is_size, &values.most) and values.least <= values.most
        and column_ends(line))


cdef const char* why_impossible(const Rule* rule) noexcept nogil:
    # Why NCCL could never follow the rule, or NULL if it could.
    cdef bint gathers = rule.collective in (ncclFuncAllGather, ncclFuncReduceScatter)
    if rule.algorithm >= NCCL_ALGO_NVLS and rule.protocol in (NCCL_PROTO_LL, NCCL_PROTO_LL128):
        return "NCCL runs this algorithm only with the protocol simple"
    if rule.collective == ANY or rule.algorithm in (ANY, NCCL_ALGO_RING):
        return NULL
    if rule.collective != ncclFuncAllReduce and not gathers:
        return "NCCL has only the algorithm ring for broadcast and reduce"
    if rule.algorithm == NCCL_ALGO_TREE and gathers:
        return "NCCL has the algorithm tree only for all_reduce"
    if rule.algorithm == NCCL_ALGO_PAT and not gathers:
        return "NCCL has the algorithm pat only for all_gather and reduce_scatter"
    return NULL


cdef int read_rule(Line* line, Rule* rule) noexcept nogil:
    cdef const char* count = "a count such as 8, a range such as 8-64 or 8-, or *"
    cdef uint64_t channels = 0
    # The names are uccl-bench's, or else NCCL's own.
    if not (
        take_name(line, "broadcast reduce all_gather reduce_scatter all_reduce", &rule.collective)
        or take_name(line, "broadcast reduce allgather reducescatter allreduce", &rule.collective)
    ):
        return fail_column(
            line, "collective", "all_reduce, all_gather, reduce_scatter, broadcast, reduce or *")
    if not take_range(line, True, &rule.bytes):
        return fail_column(
            line, "bytes", "a size such as 64K, a range such as 64K-1M or 64K-, or *")
    if not take_range(line, False, &rule.ranks):
        return fail_column(line, "ranks", count)
    if not take_range(line, False, &rule.nodes):
        return fail_column(line, "nodes", count)
    if not take_name(
            line, "tree ring collnetdirect collnetchain nvls nvlstree pat", &rule.algorithm):
        return fail_column(
            line, "algorithm", "ring, tree, pat, nvls, nvlstree, collnetdirect, collnetchain or *")
    if not take_name(line, "ll ll128 simple", &rule.protocol):
        return fail_column(line, "protocol", "ll, ll128, simple or *")
    if not take_wildcard(line) and not (
            take_number(line, False, &channels) and column_ends(line)
            and 1 <= channels <= <uint64_t>MAXCHANNELS):
        return fail_column(line, "channels", "from 1 to 64, or *")
    rule.channels = channels
    rule.line = line.number
    start_column(line)
    if line.rest[0] != 0:
        return fail_line(line, "a rule has seven columns; start a comment with #")
    cdef const char* problem = why_impossible(rule)
    return fail_line(line, problem) if problem != NULL else OK


cdef int read_version(Line* line) noexcept nogil:
    cdef uint64_t version = 0
    cdef bint named = take_word(line, "version") >= 0
    start_column(line)
    if not (named and take_number(line, False, &version)) or line.rest[strspn(line.rest, " ")] != 0:
        return fail_line(line, "a policy starts with the line `version 1`")
    if version != <uint64_t>POLICY_VERSION:
        return fail_column(line, "version", "1, the only one that this uccl-py reads")
    return OK


cdef int normalise(Line* line, const char* text, size_t length) noexcept nogil:
    # Copies one line of the file to line.text.
    cdef size_t i
    cdef int kept = 0
    cdef char letter
    for i in range(length):
        letter = c' ' if text[i] == c'\t' else text[i]
        if letter == c'#':
            break
        if not c' ' <= letter <= c'~':
            return fail_line(
                line, "outside comments, a policy holds only plain ASCII; retype the line, whose "
                "spaces and dashes may only look plain")
        if letter == c' ' and (kept == 0 or line.text[kept - 1] == c' '):
            continue
        if kept == LINE_BYTES - 1:
            return fail_line(line, "this is too long to be a rule")
        line.text[kept] = letter - c'A' + c'a' if c'A' <= letter <= c'Z' else letter
        kept += 1
    line.text[kept] = 0
    line.rest = line.text
    return OK


cdef uint64_t digest_of(const Policy* policy) noexcept nogil:
    # FNV-1a, over each rule up to its line number.
    cdef uint64_t digest = 0xcbf29ce484222325ULL
    cdef const unsigned char* byte
    cdef int i
    for i in range(policy.count):
        byte = <const unsigned char*>&policy.rules[i]
        while byte != <const unsigned char*>&policy.rules[i].line:
            digest = (digest ^ byte[0]) * 0x100000001b3ULL
            byte += 1
    return digest if digest != 0 else 1


cdef public int policy_parse(
    const char* text, size_t length, const char* name, Policy* policy, Fault* fault,
) noexcept nogil:
    cdef Line line
    # A UTF-8 byte-order mark is skipped, and a line may end in LF, CRLF or CR.
    cdef size_t start = 3 if length >= 3 and memcmp(text, "\xef\xbb\xbf", 3) == 0 else 0
    cdef size_t end
    cdef bint versioned = False
    line.name = name
    line.number = 0
    line.fault = fault
    policy.count = 0
    if length > <size_t>POLICY_BYTES_MAX:
        return fault_set(fault, E_SETTING, "%.200s is larger than 1 MiB, so it is no policy", name)
    if length != 0 and memchr(text, 0, length) != NULL:
        return fault_set(fault, E_SETTING, "%.200s is not UTF-8 text; save it as UTF-8", name)
    while start < length:
        end = start
        while end < length and text[end] != c'\n' and text[end] != c'\r':
            end += 1
        line.number += 1
        if normalise(&line, text + start, end - start) != OK:
            return fault.code
        start = end + 1 + (end + 1 < length and text[end] == c'\r' and text[end + 1] == c'\n')
        if line.text[0] == 0:
            continue
        if not versioned:
            if read_version(&line) != OK:
                return fault.code
            versioned = True
        elif policy.count == RULES_MAX:
            return fail_line(&line, "a policy holds at most 4096 rules")
        elif read_rule(&line, &policy.rules[policy.count]) != OK:
            return fault.code
        else:
            policy.count += 1
    if not versioned:
        return fault_set(
            fault, E_SETTING, "%.200s is empty; a policy starts with the line `version 1`", name)
    policy.digest = digest_of(policy)
    return OK


cdef int unreadable(const char* path, Fault* fault) noexcept nogil:
    return fault_set(
        fault, E_SETTING,
        "cannot read the policy %.300s: %s; UCCL_PY_TUNER_POLICY must name it on every node", path,
        strerror(errno))


cdef public int policy_read(const char* path, Policy* policy, Fault* fault) noexcept nogil:
    cdef FILE* file = fopen(path, "re")
    if file == NULL:
        return unreadable(path, fault)
    cdef char* text = <char*>malloc(POLICY_BYTES_MAX + 1)
    cdef size_t length = fread(text, 1, POLICY_BYTES_MAX + 1, file) if text != NULL else 0
    cdef int code
    if text == NULL:
        code = fault_set(fault, E_MEMORY, "out of memory for %.300s", path)
    elif ferror(file):
        code = unreadable(path, fault)
    else:
        code = policy_parse(text, length, path, policy, fault)
    fclose(file)
    free(text)
    return code
