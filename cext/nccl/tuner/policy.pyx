from libc.errno cimport errno
from libc.stdint cimport UINT64_MAX
from libc.stdio cimport FILE, fclose, ferror, fopen, fread
from libc.stdlib cimport free, malloc, strtoull
from libc.string cimport memchr, memcmp, strcspn, strerror, strncmp, strspn

from cext.base.fault cimport E_MEMORY, E_SETTING, OK, fault_set
from cext.base.quantity cimport quantity_bytes
from cext.nccl.abi cimport (
    NCCL_ALL_GATHER, NCCL_ALL_REDUCE, NCCL_CHANNELS_MAX, NCCL_LL, NCCL_LL128, NCCL_NVLS, NCCL_PAT,
    NCCL_REDUCE_SCATTER, NCCL_RING, NCCL_TREE)

cdef enum:
    LINE_BYTES = 256        # without its comment
    WORD_BYTES = 24

cdef struct Line:
    const char* name
    int number
    Fault* fault
    const char* rest        # what has not been read
    const char* column      # the start of the one being read
    char text[LINE_BYTES]   # in lower case, with every blank a space


cdef int refuse(Line* line, const char* column, const char* expected) noexcept nogil:
    cdef int length = strcspn(line.column, " ")
    if length == 0:
        return fault_set(
            line.fault, E_SETTING,
            "%.200s line %d: %s is missing; a rule is: collective bytes ranks nodes algorithm "
            "protocol channels", line.name, line.number, column)
    return fault_set(
        line.fault, E_SETTING, "%.200s line %d: %s is '%.*s', but must be %s", line.name,
        line.number, column, min(length, 40), line.column, expected)


cdef int complain(Line* line, const char* problem) noexcept nogil:
    return fault_set(line.fault, E_SETTING, "%.200s line %d: %s", line.name, line.number, problem)


cdef inline void skip_spaces(Line* line) noexcept nogil:
    line.rest += strspn(line.rest, " ")


cdef int take_word(Line* line, const char* words) noexcept nogil:
    # Its position in a list such as "a b", whatever its hyphens; or -1, having taken nothing.
    cdef char word[WORD_BYTES]
    cdef const char* end = line.rest
    cdef int length = 0
    cdef int index = 0
    while end[0] != 0 and end[0] != c' ' and length < WORD_BYTES:
        word[length] = end[0]
        length += end[0] != c'_' and end[0] != c'-'
        end += 1
    while words[0] != 0:
        if <int>strcspn(words, " ") == length and strncmp(words, word, length) == 0:
            line.rest = end
            return index
        words += strcspn(words, " ")
        words += strspn(words, " ")
        index += 1
    return -1


cdef bint begins_any(Line* line) noexcept nogil:
    # Starts the next column, and takes it if it leaves the matter open.
    skip_spaces(line)
    line.column = line.rest
    return take_word(line, "* any auto default") >= 0


cdef bint take_name(Line* line, const char* names, int* found) noexcept nogil:
    found[0] = ANY
    if begins_any(line):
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


cdef bint take_span(Line* line, bint is_size, Span* span) noexcept nogil:
    span.least = 0
    span.most = UINT64_MAX
    if begins_any(line):
        return True
    if not take_number(line, is_size, &span.least):
        return False
    if line.rest[0] != c'-':
        span.most = span.least
        return column_ends(line)
    line.rest += 1
    return column_ends(line) or (
        take_number(line, is_size, &span.most) and span.least <= span.most and column_ends(line))


cdef const char* impossibility(const Rule* rule) noexcept nogil:
    cdef bint gathers = rule.collective in (NCCL_ALL_GATHER, NCCL_REDUCE_SCATTER)
    if rule.algorithm >= NCCL_NVLS and rule.protocol in (NCCL_LL, NCCL_LL128):
        return "NCCL runs this algorithm only with the protocol simple"
    if rule.collective == ANY or rule.algorithm in (ANY, NCCL_RING):
        return NULL
    if rule.collective != NCCL_ALL_REDUCE and not gathers:
        return "NCCL has only the algorithm ring for broadcast and reduce"
    if rule.algorithm == NCCL_TREE and gathers:
        return "NCCL has the algorithm tree only for allreduce"
    if rule.algorithm == NCCL_PAT and not gathers:
        return "NCCL has the algorithm pat only for allgather and reducescatter"
    return NULL


cdef int read_rule(Line* line, Rule* rule) noexcept nogil:
    cdef const char* count = "a count such as 8, a range such as 8-64 or 8-, or *"
    cdef uint64_t channels = 0
    if not take_name(line, "broadcast reduce allgather reducescatter allreduce", &rule.collective):
        return refuse(
            line, "collective", "allreduce, allgather, reducescatter, broadcast, reduce or *")
    if not take_span(line, True, &rule.bytes):
        return refuse(line, "bytes", "a size such as 64K, a range such as 64K-1M or 64K-, or *")
    if not take_span(line, False, &rule.ranks):
        return refuse(line, "ranks", count)
    if not take_span(line, False, &rule.nodes):
        return refuse(line, "nodes", count)
    if not take_name(
            line, "tree ring collnetdirect collnetchain nvls nvlstree pat", &rule.algorithm):
        return refuse(
            line, "algorithm", "ring, tree, pat, nvls, nvlstree, collnetdirect, collnetchain or *")
    if not take_name(line, "ll ll128 simple", &rule.protocol):
        return refuse(line, "protocol", "ll, ll128, simple or *")
    if not begins_any(line) and not (
            take_number(line, False, &channels) and column_ends(line)
            and 1 <= channels <= <uint64_t>NCCL_CHANNELS_MAX):
        return refuse(line, "channels", "from 1 to 64, or *")
    rule.channels = channels
    rule.line = line.number
    skip_spaces(line)
    if line.rest[0] != 0:
        return complain(line, "a rule has seven columns; start a comment with #")
    cdef const char* problem = impossibility(rule)
    return complain(line, problem) if problem != NULL else OK


cdef int read_version(Line* line) noexcept nogil:
    cdef uint64_t version = 0
    if strncmp(line.rest, "version", 7) != 0:
        return complain(line, "a policy starts with the line `version 1`")
    line.rest += 7 + strspn(line.rest + 7, " :=")
    line.column = line.rest
    if line.rest[0] == 0:
        return complain(line, "a policy starts with the line `version 1`")
    if (not take_number(line, False, &version) or version != <uint64_t>POLICY_VERSION
            or line.rest[strspn(line.rest, " ")] != 0):
        return refuse(line, "version", "1, the only one that this uccl-py reads")
    return OK


cdef int tidy(Line* line, const char* text, size_t length) noexcept nogil:
    cdef size_t i = 0
    cdef int kept = 0
    cdef unsigned char letter
    while i < length and text[i] != c'#':
        letter = text[i]
        if letter == 0xc2 and i + 1 < length and <unsigned char>text[i + 1] == 0xa0:
            letter = c' '       # a no-break space
            i += 1
        i += 1
        if letter == c'\t':
            letter = c' '
        if not c' ' <= letter <= c'~':
            return complain(line, "outside comments, a policy holds only plain ASCII")
        if letter == c' ' and (kept == 0 or line.text[kept - 1] == c' '):
            continue
        if kept == LINE_BYTES - 1:
            return complain(line, "this is too long to be a rule")
        line.text[kept] = letter + (32 if c'A' <= letter <= c'Z' else 0)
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
        if tidy(&line, text + start, end - start) != OK:
            return fault.code
        start = end + 1 + (end + 1 < length and text[end] == c'\r' and text[end + 1] == c'\n')
        if line.text[0] == 0:
            continue
        if not versioned:
            if read_version(&line) != OK:
                return fault.code
            versioned = True
        elif policy.count == RULES_MAX:
            return complain(&line, "a policy holds at most 4096 rules")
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
