# Keeping threads on the CPUs next to a PCI device.

cdef enum:
    CPU_WORDS = 128     # for 8192 CPUs, the most that Linux can be built for

cdef struct CpuSet:
    unsigned long words[CPU_WORDS]

# Moves the calling thread to those of the job's CPUs that are near the device at this sysfs path,
# and keeps its former set in `own`. The job's CPUs are the caller's and the main thread's. Returns
# False, and does nothing, if none of them is known to be near.
cdef extern bint affinity_enter(const char* pci_path, CpuSet* own) noexcept nogil
cdef extern void affinity_leave(const CpuSet* own) noexcept nogil
# The job's CPUs, or none if they cannot be read.
cdef extern void affinity_of_job(CpuSet* cpus) noexcept nogil
