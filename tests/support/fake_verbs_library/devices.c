// Devices, their ports and addresses.

#include <malloc.h>

#include "state.h"

enum { GIDS = 4 };
enum { TABLE_BYTES = offsetof(struct verbs_context, context) };

struct world *world;
static struct ibv_device devices[NICS_MAX];

static void map_world(void) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/state", getenv("FAKE_VERBS"));
    int fd = open(path, O_RDWR | O_CLOEXEC);
    world = mmap(NULL, sizeof *world, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    for (int i = 0; i < world->count; i++) sprintf(devices[i].name, "fake%d", i);
}

static struct world *find_world(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    return pthread_once(&once, map_world), world;
}

int ibv_fork_init(void) { return find_world()->nics[0].fork_inits++, 0; }

enum ibv_fork_status ibv_is_fork_initialized(void) {
    return find_world()->nics[0].old_kernel ? IBV_FORK_DISABLED : IBV_FORK_UNNEEDED;
}

struct ibv_device **ibv_get_device_list(int *count) {
    struct ibv_device **list = calloc(NICS_MAX + 1, sizeof *list);
    for (int i = 0; i < find_world()->count; i++) list[i] = &devices[i];
    if (count) *count = world->count;
    return list;
}

void ibv_free_device_list(struct ibv_device **list) { free(list); }

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC)) return NULL;
    struct verbs_context *table = calloc(1, TABLE_BYTES + sizeof(struct context));
    struct context *c = (struct context *)&table->context;
    c->context = (struct ibv_context){.device = device, .async_fd = ends[0], .ops = {
        .poll_cq = poll_cq, .req_notify_cq = req_notify_cq, .post_send = post_send,
        .post_recv = post_recv, .post_srq_recv = post_srq_recv}};
    c->event_writer = ends[1];
    c->nic = &world->nics[device - devices];
    c->gid_index = c->nic->gid_index;
    c->next_key = (device - devices) << 24;  // so that one NIC's keys never fit another
    if (c->nic->extended) offer_extended_verbs(table);
    return &c->context;
}

int ibv_close_device(struct ibv_context *context) {
    struct context *own = (struct context *)context;
    if (own->running) {
        { LOCKED(own); c->running = false; }
        eventfd_write(own->doorbell, 1);
        pthread_join(own->thread, NULL);
        close(own->socket), close(own->doorbell), close(own->memory);
    }
    close(context->async_fd), close(own->event_writer);
    return empty(&own->ahs), free((char *)own - TABLE_BYTES), 0;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *limits) {
    struct nic *nic = NIC(context);
    *limits = (struct ibv_device_attr){
        .sys_image_guid = 0xfa4e00 + (context->device - devices), .max_qp = nic->max_qp,
        .max_qp_wr = nic->max_qp_wr, .max_cqe = nic->max_cqe, .max_srq = nic->max_srq,
        .max_srq_wr = nic->max_srq ? nic->max_qp_wr : 0, .max_qp_rd_atom = 16,
        .max_qp_init_rd_atom = 16, .phys_port_cnt = 1};
    return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *out) {
    struct ibv_port_attr *found = (struct ibv_port_attr *)out;
    struct nic *nic = NIC(context);
    if (nic->removed) return EIO;
    found->state = nic->down ? IBV_PORT_DOWN : IBV_PORT_ACTIVE;
    found->active_mtu = IBV_MTU_4096;
    found->gid_tbl_len = GIDS;
    found->pkey_tbl_len = nic->infiniband ? 4 : 1;
    found->lid = nic->lid;
    found->link_layer = nic->infiniband ? IBV_LINK_LAYER_INFINIBAND : IBV_LINK_LAYER_ETHERNET;
    found->flags = nic->grh_required || !nic->infiniband ? IBV_QPF_GRH_REQUIRED : 0;
    return 0;
}

union ibv_gid gid_of(const struct nic *nic, int which) {
    uint8_t last = 1 + (nic - world->nics) + NICS_MAX * which;
    if (nic->infiniband) return (union ibv_gid){.raw = {0xfe, 0x80, [8] = 2, [15] = last}};
    if (nic->ipv6) return (union ibv_gid){.raw = {0x20, 0x01, 0x0d, 0xb8, [15] = last}};
    return (union ibv_gid){.raw = {[10] = 0xff, 0xff, 192, 0, 2, last}};
}

static bool has_gid(const struct nic *nic, int index) {
    return nic->gid_index >= 0 && (uint64_t)(index - nic->gid_index) < nic->gid_count;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid) {
    struct nic *nic = NIC(context);
    *gid = has_gid(nic, index) ? gid_of(nic, index - nic->gid_index) : (union ibv_gid){};
    return 0;
}

uint16_t pkey(const struct nic *nic, int index) {
    return index == 0 ? nic->pkey0 : index == 1 ? nic->pkey1 : 0;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *key) {
    return *key = htobe16(pkey(NIC(context), index)), 0;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
    struct ibv_pd *pd = NEW(ibv_pd);
    return pd->context = context, pd;
}

int ibv_dealloc_pd(struct ibv_pd *pd) {
    LOCKED(pd->context);
    return c->users ? EBUSY : (free(pd), 0);
}

int resolve(struct nic *nic, const struct ibv_ah_attr *given, struct av *av) {
    const struct nic *target = &world->nics[(given->grh.dgid.raw[15] - 1u) % NICS_MAX];
    if (given->is_global ? !has_gid(nic, given->grh.sgid_index)
                         : !nic->infiniband || nic->grh_required)
        return EINVAL;
    *av = (struct av){*given, target->mac};
    if (nic->infiniband) return 0;
    if (!target->silent && target->rail == nic->rail) return 0;
    nic->resolving++;
    int64_t since = clock_ns();
    while (clock_ns() - since < (target->silent ?: target->rail != nic->rail) * 1000000000)
        usleep(10000);
    return nic->resolving--, ETIMEDOUT;
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *given) {
    struct nic *nic = NIC(pd->context);
    struct av av;
    nic->ah_attempts++;
    while (nic->ahs_allowed && nic->ahs >= nic->ahs_allowed) usleep(1000);
    int error = resolve(nic, given, &av);
    if (error) return fail_with(error);
    LOCKED(pd->context);
    struct ah *made = NEW(ah);
    made->ah.context = pd->context;
    made->av = av;
    push(&c->ahs, made);
    c->users++, nic->ahs++;
    nic->ah_heap_bytes += malloc_usable_size(made) + sizeof(size_t);
    return &made->ah;
}

int ibv_destroy_ah(struct ibv_ah *ah) {
    LOCKED(ah->context);
    if (c->nic->removed) return EIO;
    require(!AH(ah)->destroyed, "an address handle was destroyed twice");
    require(!AH(ah)->sends, "an address handle was destroyed before its sends completed");
    AH(ah)->destroyed = true;
    c->users--, c->nic->ahs--;
    return 0;
}
