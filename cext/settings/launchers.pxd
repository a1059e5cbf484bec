# The variables by which each launcher tells a process its rank. Reports name the rank from them,
# and uccl_py/_bootstrap/launchers.py reads the whole job.

cdef struct Launcher:
    const char* name
    const char* rank
    const char* world_size
    const char* local_rank

cdef enum:
    LAUNCHER_COUNT = 4


cdef inline Launcher launcher_at(int index) noexcept nogil:
    # The innermost launcher comes first, because srun often starts mpirun or torchrun.
    cdef Launcher table[LAUNCHER_COUNT]
    table[0] = Launcher("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK")
    table[1] = Launcher(
        "mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK")
    table[2] = Launcher("mpiexec", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID")
    table[3] = Launcher("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")
    return table[index]
