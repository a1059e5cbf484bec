# What every wire provides. A wire moves packets between a Core and one NIC port; its functions run
# with the engine locked, and never block, unless their comments say otherwise.
#
# udp/ stands alone. The RDMA wires are layers, each of which imports only those below it: verbs/
# (the library, ports, CQs, the control thread and the AH cache), then ud/, then direct/, which
# rdma.pxd joins. bundle.pxd makes one wire of several, for an engine with several ports. shm/ has
# no port: it gives the core a mailbox for each peer on this host.

from libc.stdint cimport int64_t, uint32_t, uint64_t

from cext.base.fault cimport Fault
from cext.base.threads cimport atomic_get
from cext.core.api cimport Config, Core
from cext.core.packet cimport PORTS_MAX, Address

cdef enum:
    DEVICES_MAX = 64
    FILTER_BYTES = 2048
    MEMLOCK_SHARES = 4              # several engines, and NCCL, may share the memlock limit
    ADDRESS_TEXT_BYTES = 46         # INET6_ADDRSTRLEN

cdef enum:
    ECN_MASK = 3                    # the low bits of a traffic class
    ECN_CAPABLE = 2
    ECN_CONGESTED = 3

cdef struct WireOptions:
    # The settings that choose and shape a device; docs/settings.md describes them.
    char hca[FILTER_BYTES]          # in NCCL_IB_HCA's syntax; empty for any
    char ifname[FILTER_BYTES]       # in NCCL_SOCKET_IFNAME's syntax; empty for any
    int rdma_family                 # AF_INET, AF_INET6, or 0 to prefer IPv4
    int socket_family               # AF_INET, AF_INET6, or 0 for either
    int first_port                  # of the UDP ports to bind; 0 lets the kernel choose
    int last_port
    Address range                   # an address must share its first range_bits bits, out of 128
    int range_bits
    bint range_is_rdma              # the range came from NCCL's variable, so sockets ignore it
    int gid_index                   # -1 lets the wire choose
    int roce_version
    int traffic_class               # the whole byte, or -1 if unset
    int control_traffic_class       # -1 follows traffic_class
    int service_level               # -1 if unset
    int pkey_index                  # in an InfiniBand port's table of partition keys
    int mtu                         # cap on the link's MTU (udp) or the verbs MTU (ud); 0 for none
    int link_mbps                   # -1 takes the port's speed; 0 gives the core no estimate
    int paths                       # 0 lets the wire choose
    int send_qps                    # 0 lets the wire choose; 1 allows no send-only QPs
    bint use_inline                 # small packets are copied into their work requests
    bint use_chains                 # work requests are posted several to a call
    bint use_timestamps             # the NIC's own, where it has them
    # For `direct` alone
    bint use_ece                    # enhanced connection establishment
    int chunk_bytes                 # 0 lets the wire choose
    int pipes_per_peer              # 0 lets the wire choose
    int pipes_total
    int64_t stall_ns                # 0 lets the wire choose
    int ack_timeout                 # as ibv_qp_attr.timeout encodes it; 0 is for ever
    int retry_count
    int relaxed_ordering            # 0: never; 1: required; 2: where the NIC has it

cdef struct Device:
    int wire
    char name[64]                   # mlx5_0, or eth0
    char interface[16]              # its network interface; empty if it has none
    int port                        # 1 for udp
    int gid_index                   # -1 for udp
    Address address                 # `port` is 0
    int mtu
    int speed_mbps                  # 0 if unknown
    uint64_t guid
    char pci_path[256]              # resolved sysfs path; empty if it is not a PCI device
    bint gpu_by_address             # GPU memory can be registered by its address (nvidia-peermem)
    bint gpu_by_dmabuf              # the NIC takes DMA-BUFs; whether CUDA exports them is not known

cdef struct DeviceSet:
    # The devices of one engine: those that it stripes over, and then spares, nearest first.
    int count
    int striped
    Device each[PORTS_MAX]

cdef struct MemoryRange:
    # Memory to register.
    char* address                   # the CPU never reads or writes through this
    uint64_t length                 # not 0
    bint on_gpu
    bint read_only                  # it will only be sent from, and its pages may be unwritable
    int dmabuf                      # a descriptor, which may be closed afterwards; or -1
    uint64_t dmabuf_offset          # of `address` in the DMA-BUF

cdef struct Registration:
    # Each wire fills in the places of its own port. Both keys serve for any address in the memory.
    void* mrs[PORTS_MAX]            # the wire's record of the MR; NULL once it is deregistered
    uint32_t lkeys[PORTS_MAX]
    uint32_t rkeys[PORTS_MAX]

cdef struct Wire:
    # Each wire's own struct starts with this one.

    # The wire fills in its address, sizes, paths, timing and pipes, and the engine the rest.
    Config config
    char description[256]           # for the log: address or GID, MTU, and what a path is
    uint32_t queue_pairs            # 0 for udp
    uint64_t send_errors            # packets that the host refused; the core sees them as lost
    int fd                          # readable when there may be something to receive
    # Atomic, and set by the engine: when a thread last woke from sleeping on `fd`, or NEVER while
    # one sleeps.
    int64_t woke_ns
    int64_t resting_until_ns        # passes leave out `receive` until then; the engine sets it

    # A bundle sets these, which are otherwise 0.
    uint32_t port                   # the core's number for it
    Wire** siblings                 # all the bundle's wires, this one included, and then NULL
    bint is_spare
    int64_t condemned               # atomic: the wire is to die at its next `receive`

    int64_t has_piped               # atomic: it has been asked for a pipe

    # Gives the core a bounded batch of arrivals and departures, calling core_advance first if they
    # may be later than its time. Returns how many, or -1 with `fault` set if the device is dead.
    int (*receive)(Wire* wire, Core* core, Fault* fault) noexcept nogil
    # Sends a bounded batch from core_transmit, and keeps no pointer to a plain payload. Returns how
    # many, or -1 if the device is dead. The engine calls again while the count is positive.
    int (*transmit)(Wire* wire, Core* core, Fault* fault) noexcept nogil
    # Asks for `fd` to become readable at the next event. The engine then calls `receive` once more,
    # and sleeps only if that found nothing. May be NULL.
    void (*arm)(Wire* wire) noexcept nogil
    # Frees the wire. It is called with the engine unlocked, and may block.
    void (*close)(Wire* wire) noexcept nogil

    # The rest is NULL unless the NIC can reach the caller's memory, which is so on `direct`.

    # These two are called from any thread with the engine unlocked, and may block.
    int (*register_memory)(
        Wire* wire, const MemoryRange* memory, Registration* registration, Fault* fault,
    ) noexcept nogil
    # No request may be using the memory, which core_deregister and engine_quiesce see to. `close`
    # deregisters whatever is left.
    void (*deregister_memory)(Wire* wire, Registration* registration) noexcept nogil
    # Starts a read of the byte at `address`, in writable registered memory. Once `flushed` has
    # reached `ticket`, the GPU that owns the byte sees all that had been received before. Unless
    # that is so at once, it takes passes of the engine and counts as one of the core's events.
    # Fails only for want of memory. If the wire dies (Engine.fault), `flushed` stops.
    int (*flush)(
        Wire* wire, const char* address, const Registration* registration, uint64_t* ticket,
        Fault* fault,
    ) noexcept nogil
    uint64_t flushed

# udp/udp.pxd and rdma.pxd each offer two functions, which may block:
#
#   int NAME_devices(const WireOptions*, Device* devices, int* count, Fault*)
#       Up to DEVICES_MAX usable devices in a stable order. With none it returns a fault that says
#       why.
#   int NAME_open(const Device*, const WireOptions*, Wire** wire, Fault*)

# Whether NCCL's filter syntax ("^", "=", prefixes, commas, ":port") selects this device. A
# network interface has the port -1.
cdef extern bint filter_selects(const char* pattern, const char* name, int port) noexcept nogil
# The filter's first entry that names this device, or NULL. An entry is "name:port:rail:plane".
cdef extern const char* filter_entry(const char* pattern, const char* name, int port) noexcept nogil
# The number after the entry's first, second or third colon; -1 if there is none.
cdef extern int filter_field(const char* entry, int position) noexcept nogil
# Whether the address is within WireOptions.range.
cdef extern bint options_allow(const WireOptions* options, const Address* address) noexcept nogil
# Writes the address without its port, in at most ADDRESS_TEXT_BYTES.
cdef extern void address_format(const Address* address, char* text) noexcept nogil
# Reads the first line of a small file, whose path is formatted like printf. False if it cannot.
cdef extern bint sysfs_read(char* text, size_t size, const char* form, ...) noexcept nogil
# Sets device.pci_path from a sysfs "device" link.
cdef extern void device_find_pci_path(Device* device, const char* link) noexcept nogil
# How many bytes this process may register with a NIC: UINT64_MAX if no memlock limit applies.
cdef extern uint64_t verbs_memlock_limit() noexcept nogil


cdef inline int64_t wire_doubt_ns(
    const Wire* wire, int64_t empty_ns, int64_t now_ns,
) noexcept nogil:
    # How long something that is read now may have waited in a queue that was empty at `empty_ns`.
    # Sleep on the wire does not count, since an arrival would have ended it.
    return max(now_ns - max(empty_ns, atomic_get(&wire.woke_ns)), <int64_t>0)


cdef inline uint64_t memlock_budget() noexcept nogil:
    # The most bytes that one wire's buffers, or one array registered for a call, may lock.
    return verbs_memlock_limit() // MEMLOCK_SHARES
