# A Part, with the program and the address space that it uses.

@cython.final
@cython.auto_pickle(False)
cdef class Role:
    cdef parts.Part part
    cdef Compiled compiled
    cdef size_t memory_bytes
    cdef dict outgoing      # connections, by peer
    cdef dict incoming

    def __cinit__(self, plan, int urgency, int64_t delay_ns):
        cdef parts.Part* part = &self.part
        if not 0 <= urgency < URGENCIES:
            raise ValueError(f"there is no urgency {urgency}")
        self.compiled = Compiled(plan)
        part.program = &self.compiled.code
        part.delay_ns = delay_ns
        part.signature.call = CALL_ALL_REDUCE
        part.signature.priority = urgency
        if not comm_init(&part.comm, plan.rank, plan.world_size):
            raise MemoryError()
        cdef size_t size = max(plan.sizes) * plan.call.itemsize + 1
        cdef void* memory = mmap(
            NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)
        if memory == MAP_FAILED:
            raise MemoryError()
        part.memory = <char*>memory
        self.memory_bytes = size

    def __dealloc__(self):
        free(self.part.run)
        comm_free(&self.part.comm)
        if self.part.memory != NULL:
            munmap(self.part.memory, self.memory_bytes)

    cdef int start(self, const script.Script* work) except -1:
        cdef uint32_t peer, connection
        for peer, connection in self.outgoing.items():
            self.part.comm.outgoing[peer] = <Flow*>work.ends[2 * connection].state
        for peer, connection in self.incoming.items():
            self.part.comm.incoming[peer] = <Flow*>work.ends[2 * connection + 1].state
        parts.part_start(&self.part)
        return 0
