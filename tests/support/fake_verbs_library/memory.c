// Registered memory. A mapping that the CPU cannot read stands for a GPU's.

#include "state.h"

static struct mr *mr_of(struct context *c, uint32_t key, uint64_t at, size_t n, int use) {
    struct mr *r = c->regions[key % SLOTS];
    bool fits = r && r->mr.lkey == key && at >= r->start && at + n <= r->start + r->mr.length;
    return fits && (r->access & use) == use ? r : NULL;
}

// Stores in address order, on which NCCL's LL128 readers depend.
static void store_packet(char *place, const char *bytes, size_t n) {
    size_t done = 0;
    for (; done + 8 <= n; done += 8)
        __atomic_store_n((uint64_t *)(place + done), *(uint64_t *)(bytes + done), __ATOMIC_RELEASE);
    memcpy(place + done, bytes + done, n - done);
}

bool dma(struct context *c, uint32_t key, uint64_t at, char *bytes, size_t n, int access) {
    bool store = access & (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
    struct mr *r = mr_of(c, key, at, n, access);
    if (n == 0) return true;
    if (!r || (r->on_gpu ? c->nic->gpu_blocked : c->nic->host_blocked)) return false;
    if (!r->view)
        return (store ? pwrite(c->memory, bytes, n, at) : pread(c->memory, bytes, n, at)) == n;
    char *place = r->view + (at - r->start);
    if (!store) return memcpy(bytes, place, n), true;
    // With relaxed ordering, packets may land in any order.
    for (size_t i = 0, packets = (n + MTU - 1) / MTU; i < packets; i++) {
        size_t skip = MTU * (r->access & IBV_ACCESS_RELAXED_ORDERING ? packets - 1 - i : i);
        store_packet(place + skip, bytes + skip, n - skip < MTU ? n - skip : MTU);
    }
    return true;
}

static struct ibv_mr *add_mr(struct ibv_pd *pd, struct mr *r) {
    LOCKED(pd->context);
    while (c->regions[++c->next_key % SLOTS]) {}
    c->regions[c->next_key % SLOTS] = r;
    r->mr.context = pd->context;
    r->mr.lkey = r->mr.rkey = c->next_key;
    c->users++;
    c->nic->registrations++;
    c->nic->regions++;
    c->nic->relaxed_registrations += (r->access & IBV_ACCESS_RELAXED_ORDERING) != 0;
    return &r->mr;
}

static struct mr *new_mr(uint64_t start, size_t length, int access, bool on_gpu) {
    struct mr *r = NEW(mr);
    *r = (struct mr){.mr.length = length, .start = start, .access = access, .on_gpu = on_gpu};
    return r;
}

// Reads the protection of the mapping that holds `at`, and returns where that mapping ends.
static uint64_t find_protection(uint64_t at, char *protection) {
    FILE *maps = fopen("/proc/self/maps", "re");
    uint64_t from, to;
    bool found = false;
    while (!found && fscanf(maps, "%lx-%lx %4s%*[^\n]", &from, &to, protection) == 3)
        found = from <= at && at < to;
    if (!found) protection[0] = 0;
    fclose(maps);
    return to;
}

struct ibv_mr *ibv_reg_mr_iova2(
    struct ibv_pd *pd, void *start, size_t length, uint64_t at, unsigned access) {
    struct nic *nic = NIC(pd->context);
    char protection[5];
    uint64_t end = find_protection(at, protection);
    bool on_gpu = protection[0] == '-';
    if (nic->register_error) return fail_with(nic->register_error);
    if (nic->removed) return fail_with(EIO);
    if (length == 0) return fail_with(EINVAL);
    // nvidia-peermem pins within one of the GPU's mappings.
    if (!protection[0] || (on_gpu && (!nic->peermem || at + length > end))
        || (!on_gpu && access & IBV_ACCESS_LOCAL_WRITE && protection[1] != 'w'))
        return fail_with(EFAULT);
    if (!on_gpu && !pin(length)) return fail_with(ENOMEM);
    struct mr *r = new_mr(at, length, access, on_gpu);
    r->view = on_gpu ? NULL : start;
    if (on_gpu && protection[3] == 's') {
        size_t skip = at % getpagesize();
        r->mapped = skip + length;
        r->alias = mremap((char *)start - skip, 0, r->mapped, MREMAP_MAYMOVE);
        if (r->alias == MAP_FAILED) return free(r), fail_with(EFAULT);
        mprotect(r->alias, r->mapped, PROT_READ | PROT_WRITE);
        r->view = r->alias + skip;
    }
    return add_mr(pd, r);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *start, size_t length, int access) {
    return ibv_reg_mr_iova2(pd, start, length, (uint64_t)start, access);
}

struct ibv_mr *ibv_reg_dmabuf_mr(
    struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t at, int fd, int access) {
    struct nic *nic = NIC(pd->context);
    if (nic->removed) return fail_with(EIO);
    if (!nic->dmabuf) return fail_with(EOPNOTSUPP);
    if (fd < 0) return fail_with(EBADF);
    if (nic->register_error) return fail_with(nic->register_error);
    if ((offset - at) % getpagesize()) return fail_with(EINVAL);
    char *alias = mmap(NULL, offset + length, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (alias == MAP_FAILED) return fail_with(EINVAL);
    struct mr *r = new_mr(at, length, access, true);
    r->alias = alias, r->mapped = offset + length, r->view = alias + offset;
    nic->dmabuf_registrations++;
    return add_mr(pd, r);
}

int ibv_dereg_mr(struct ibv_mr *mr) {
    LOCKED(mr->context);
    struct mr *r = (struct mr *)mr;
    if (c->nic->removed) return EIO;
    if (c->nic->deregister_error) return c->nic->deregister_error;
    c->regions[mr->lkey % SLOTS] = NULL;
    c->users--;
    c->nic->regions--;
    if (!r->on_gpu) pin(-mr->length);
    if (r->alias) munmap(r->alias, r->mapped);
    free(r);
    return 0;
}
