from libc.stdio cimport FILE, fclose, fgetc, fopen, fscanf, snprintf
from libc.string cimport memset
from posix.unistd cimport getpid

cdef extern from "<sched.h>" nogil:
    ctypedef struct cpu_set_t:
        pass
    int sched_getaffinity(int, size_t, cpu_set_t*)
    int sched_setaffinity(int, size_t, const cpu_set_t*)
    void CPU_SET_S(size_t, size_t, cpu_set_t*)


cdef void read_near(const char* pci_path, CpuSet* near) noexcept nogil:
    # The kernel writes such lists as "0-31,64-95".
    cdef char path[512]
    cdef unsigned first, last, cpu
    memset(near, 0, sizeof(CpuSet))
    snprintf(path, sizeof(path), "%s/local_cpulist", pci_path)
    cdef FILE* file = fopen(path, "re")
    if file == NULL:
        return
    while fscanf(file, "%u", &first) == 1:
        last = first
        fscanf(file, "-%u", &last)
        for cpu in range(first, min(last, 8 * sizeof(CpuSet) - 1) + 1):
            CPU_SET_S(cpu, sizeof(CpuSet), <cpu_set_t*>near)
        if fgetc(file) != c',':
            break
    fclose(file)


cdef public void affinity_of_job(CpuSet* cpus) noexcept nogil:
    # The caller alone may have been pinned to one core, which it will keep busy.
    cdef CpuSet process
    cdef int i
    memset(cpus, 0, sizeof(CpuSet))
    memset(&process, 0, sizeof(CpuSet))
    sched_getaffinity(0, sizeof(CpuSet), <cpu_set_t*>cpus)
    sched_getaffinity(getpid(), sizeof(CpuSet), <cpu_set_t*>&process)
    for i in range(CPU_WORDS):
        cpus.words[i] |= process.words[i]


cdef public bint affinity_enter(const char* pci_path, CpuSet* own) noexcept nogil:
    cdef CpuSet near, job
    cdef int i
    if pci_path[0] == 0 or sched_getaffinity(0, sizeof(CpuSet), <cpu_set_t*>own) != 0:
        return False
    affinity_of_job(&job)
    read_near(pci_path, &near)
    for i in range(CPU_WORDS):
        near.words[i] &= job.words[i]
    # The kernel refuses an empty set.
    return sched_setaffinity(0, sizeof(CpuSet), <cpu_set_t*>&near) == 0


cdef public void affinity_leave(const CpuSet* own) noexcept nogil:
    sched_setaffinity(0, sizeof(CpuSet), <const cpu_set_t*>own)
