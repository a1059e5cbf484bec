# The format of packets and handles. Fields are little-endian and unpadded; 32-bit counters wrap.
# docs/protocol.md describes the exchanges.

from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

cdef enum:
    PROTOCOL_VERSION = 4
    HANDLE_MAGIC = 0x59504355       # "UCPY"
    NAME_BYTES = 48
    PACKET_BYTES_MIN = 1024         # every packet but a chunk fits in this
    PACKET_BYTES_MAX = 65487        # the most that UDP carries on loopback under both IP versions
    CHUNK_ALIGN = 128               # NCCL's LL128 readers need whole aligned lines of this size
    CREDIT_BYTES = 4096             # what one credit pays for on a pipe: one of the NIC's packets
    WINDOW_MAX = 65535              # credits
    PORTS_MAX = 8                   # of one engine, so a bit for each pair of ports fits a word
    PATHS_MAX = 64                  # between two ports
    PIPES_MAX = 32                  # from one port to another
    FIRST_PIPE_PATH = PATHS_MAX - PIPES_MAX     # pipes take the path numbers from here on
    SEQUENCE_SPAN = 2048            # a sender stays this close to its oldest unacknowledged chunk
    CONTROL_SPAN = 16               # a sender has at most so many unconfirmed control segments
    ECHOES_MAX = 16
    SEGMENT_BYTES = 896             # the frames in one packet
    EAGER_BYTES_MAX = 512
    EAGER_OVERHEAD_BYTES = 64       # counted for each eager message, since an empty one takes room
    EAGER_ALLOWANCE_MAX = 16384
    PRIORITIES = 8                  # 0 is the most urgent
    PRIORITY_DEFAULT = 4

cdef enum:
    WIRE_UDP = 1
    WIRE_UD = 2
    WIRE_DIRECT = 3
    WIRE_SIM = 255

cdef enum:
    MEMORY_PLAIN = 0        # only the CPU can reach it
    MEMORY_REGISTERED = 1   # both the CPU and the NIC can reach it
    MEMORY_DEVICE = 2       # only the NIC can reach it

cdef packed struct Address:
    uint8_t ip[16]      # an IPv6 address, an IPv4 one mapped into IPv6, or a GID
    uint32_t port       # UDP port or queue pair number
    uint16_t lid        # InfiniBand only
    uint16_t rail       # the NIC's place among its host's; NICs in the same place are paired first

cdef struct PortList:
    # An engine's ports. The first `striped` share its traffic, and the rest are spares.
    uint32_t count
    uint32_t striped
    Address each[PORTS_MAX]

cdef packed struct Handle:      # all a sender needs to reach a listener; see handle_bytes
    uint32_t magic
    uint8_t version
    uint8_t wire
    uint8_t ports               # as in a PortList
    uint8_t striped
    uint64_t engine             # the engine's random id
    uint64_t token              # the listener's random id
    Address address             # of the first port
    char name[NAME_BYTES]       # host and device, for messages
    Address others[PORTS_MAX - 1]

cdef enum:
    KIND_HELLO = 1      # Header, Hello
    KIND_WELCOME = 2    # Header, Hello
    KIND_RESET = 3      # Header
    KIND_CONTROL = 4    # Header, Control, Echo[echoes], uint64[sack_words], segment
    KIND_DATA = 5       # Header, Data, payload

cdef enum:
    FLAG_PROBE = 1      # control: acknowledge this at once. Hello: it only tries a pair of ports
    FLAG_LAST = 2       # data: ends its message
    FLAG_CANCELLED = 4  # data: only fills its sequence number
    FLAG_RESENT = 8     # data: sent before. Probe: earlier ones have long gone unanswered
    FLAG_STARVED = 16   # the sender's link went idle for want of credit
    FLAG_BYE = 32       # reset: the engine closed in good order
    FLAG_MOVED = 32     # data: first sent by another route, whose credit paid for it
    FLAG_CREDIT_PENDING = 64    # control: your demand is known, and more credit will follow
    FLAG_MORE = 128     # data: another chunk follows without waiting, so one ACK can serve both

cdef packed struct Header:      # 26 bytes
    uint8_t version
    uint8_t kind
    uint8_t path
    uint8_t flags
    uint32_t number     # counts every packet on this route; state in an older one is ignored
    uint64_t session    # the receiver's random id for this peer; in a first hello, its engine id
    uint32_t demand     # credits spent so far, plus the cost of what is matched and waiting
    uint16_t window     # the sender's window, in credits
    uint16_t rivals     # its other peers that have chunks waiting, and so take turns with this one
    uint8_t port_priority   # the sender's port times 16, plus its most urgent chunk's priority
    uint8_t heard_path  # one more than the path of a control packet that came in order; or 0

cdef packed struct Data:        # 20 bytes
    uint64_t buffer     # from the CTS that the message matched
    uint32_t sequence
    uint32_t offset     # in units of CHUNK_ALIGN; in a cancelled chunk, the credits that it cost
    uint32_t delay_ns   # queueing that the latest chunk met; in a moved one, the pair that paid

cdef packed struct Control:     # 49 bytes
    uint64_t reply_session      # with reply_port, lets an engine that forgot us send a reset
    uint32_t reply_port
    uint32_t acknowledged       # every chunk before this has arrived
    uint32_t segments_applied   # every segment before this has taken effect
    uint32_t close_barrier      # segments that must take effect before this may complete a send
    uint32_t grant              # credits that may have been spent in all; can be lowered
    uint32_t gap_ns             # a credit's time at the bottleneck before this port; 0 if unknown
    uint32_t clock_ns           # this engine's time now
    uint32_t segments_early     # bit i: segment `segments_applied` plus i has arrived
    uint16_t eager_bytes        # the most bytes of unconfirmed eager messages
    uint16_t late_us            # how late this engine reads its arrivals, on average
    uint16_t doubt_us           # the echoed packets may have arrived this much earlier
    uint8_t span                # the most unconfirmed segments, up to CONTROL_SPAN
    uint8_t echoes
    uint8_t sack_words          # bit i: `acknowledged`, rounded down to 64, plus i has arrived

cdef enum:
    ECHO_PROBE = 1      # `id` is a control packet's number, not a chunk's sequence number
    ECHO_MARKED = 2     # it carried ECN's congestion mark
    ECHO_SEGMENT = 4    # `id` is a control segment's index

cdef packed struct Echo:        # 10 bytes; reports one arrival
    uint32_t id
    uint32_t clock_ns
    uint8_t path
    uint8_t flags

cdef packed struct Hello:       # see hello_bytes
    uint64_t engine
    uint64_t session
    uint64_t incarnation        # orders the sessions of one engine
    uint32_t origin             # first value of every counter that the sender of this uses
    uint32_t packet_bytes
    uint32_t copy_bytes         # the largest payload with plain memory at either end
    Address address             # of the first port
    char name[NAME_BYTES]
    uint8_t wire
    uint8_t ports               # as in a PortList
    uint8_t striped
    uint8_t round               # counts rounds of hellos; a welcome repeats that of its hello
    Address others[PORTS_MAX - 1]

# A control segment is a uint32 index, then frames. Segments take effect once each, in order. They
# are numbered apart from chunks, so that a stalled chunk never holds up the frame that fences it.
cdef enum:
    FRAME_OPEN = 1      # sender: Frame (its own id for the flow), Open
    FRAME_ACCEPT = 2    # receiver: Frame, uint64 (its own id for the flow)
    FRAME_CTS = 3       # receiver: Frame, Cts
    FRAME_EAGER = 4     # sender: Frame, Eager, payload
    FRAME_OVERSIZE = 5  # sender: Frame, Oversize
    FRAME_DROPPED = 6   # receiver: Frame, uint64 (a buffer that will not be filled)
    FRAME_CLOSE = 7     # either: Frame, Close, text
    # In these, Frame.target is the sender's id for a pipe.
    FRAME_OFFER = 8     # sender: Frame, Offer
    FRAME_JOIN = 9      # receiver: Frame, QpInfo
    FRAME_FENCE = 10    # sender: Frame
    FRAME_FENCED = 11   # receiver: Frame, uint64 (chunks that came by it; no other ever will)
    # In these, Frame.target is again the reader's id for the flow.
    FRAME_CANCEL = 12       # receiver: Frame, uint64 (a buffer to forget, unless it is matched)
    FRAME_CANCELLED = 13    # sender: Frame, uint64 (a buffer that it has forgotten)

cdef packed struct Frame:       # 12 bytes
    uint8_t kind
    uint8_t priority
    uint16_t length             # of what follows
    uint64_t target             # the id of a flow or a pipe; see each kind above

cdef packed struct Open:
    uint64_t token
    uint64_t label

cdef packed struct Cts:         # clear to send: a buffer has been posted
    uint64_t buffer
    uint64_t tag
    uint64_t capacity
    uint64_t address            # with `rkeys`. Of plain memory: 1 if the message is only copied
    uint8_t memory
    uint32_t note               # from the receiver's caller to the sender's
    uint32_t rkeys[PORTS_MAX]   # by the receiver's port; see cts_bytes

cdef packed struct Eager:
    uint64_t tag
    uint32_t posts_seen         # the first buffer, in posting order, that it may fill

cdef packed struct Oversize:
    uint64_t buffer
    uint64_t length

cdef packed struct Close:
    int64_t detail
    int32_t code

cdef packed struct QpInfo:      # what one wire tells the other; the core only carries it
    uint32_t number             # of the queue pair
    uint32_t sequence           # of its first packet
    uint32_t mtu
    uint32_t ece_vendor         # 0 without enhanced connection establishment
    uint32_t ece_options

cdef packed struct Offer:
    QpInfo qp
    uint16_t flow_label
    uint8_t sending_port
    uint8_t receiving_port
    uint8_t index               # below PIPES_MAX

cdef enum:
    DATA_HEADER_BYTES = 46


cdef inline int32_t ahead(uint32_t a, uint32_t b) noexcept nogil:
    # How far wrapping counter `a` is past `b`.
    return <int32_t>(a - b)


cdef inline uint32_t pair_of(uint32_t local_port, uint32_t remote_port) noexcept nogil:
    # A pair of ports, as a number below 64.
    return local_port * PORTS_MAX + remote_port


cdef inline uint32_t header_port(const Header* header) noexcept nogil:
    return header.port_priority >> 4


cdef inline uint32_t header_priority(const Header* header) noexcept nogil:
    # PRIORITIES if the sender has no chunk waiting.
    return header.port_priority & 15


# Three records end with an array that has a place for each port. Places past an engine's last port
# do not travel.

cdef inline size_t handle_bytes(uint32_t ports) noexcept nogil:
    return sizeof(Handle) + (ports - <size_t>PORTS_MAX) * sizeof(Address)


cdef inline size_t hello_bytes(uint32_t ports) noexcept nogil:
    return sizeof(Hello) + (ports - <size_t>PORTS_MAX) * sizeof(Address)


cdef inline size_t cts_bytes(uint32_t ports) noexcept nogil:
    return sizeof(Cts) + (ports - <size_t>PORTS_MAX) * sizeof(uint32_t)


cdef inline bint ports_are_valid(uint32_t count, uint32_t striped) noexcept nogil:
    return 1 <= striped <= count <= PORTS_MAX


cdef inline PortList port_list(
    uint32_t count, uint32_t striped, const Address* first, const Address* others,
) noexcept nogil:
    cdef PortList ports
    memset(&ports, 0, sizeof(ports))
    ports.count = count
    ports.striped = striped
    ports.each[0] = first[0]
    memcpy(&ports.each[1], others, (count - 1) * sizeof(Address))
    return ports


cdef inline uint16_t microseconds(int64_t time_ns) noexcept nogil:
    # A time for a 16-bit field, which stops at its largest value.
    return min(time_ns // 1000, <int64_t>0xffff)


cdef inline const char* wire_name(int wire) noexcept nogil:
    if wire == WIRE_UDP:
        return "udp"
    if wire == WIRE_UD:
        return "ud"
    if wire == WIRE_DIRECT:
        return "direct"
    if wire == WIRE_SIM:
        return "sim"
    return "unknown"


cdef inline bint address_is_ipv4(const Address* address) noexcept nogil:
    cdef int i
    for i in range(12):
        if address.ip[i] != (0xff if i >= 10 else 0):
            return False
    return True
