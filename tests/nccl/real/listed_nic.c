/* Just enough of libibverbs for NCCL's own InfiniBand code to list one NIC, fake0, with GPUDirect.
   NCCL then enters that NIC in its topology for GIN, as it does on a real node. */

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <string.h>
#include <unistd.h>

#undef ibv_query_port
#define EXPORT(name, function) \
    void listed_##name(void) __attribute__((alias(#function), symver(#name "@IBVERBS_1.1")))

static struct ibv_device device = {.name = "fake0"};
static struct ibv_device* devices[] = {&device, NULL};
static struct ibv_context context = {.device = &device};

static void* list(int* count) { return *count = 1, devices; }
static void* open_device(void) { return &context; }
static int succeed(void) { return 0; }
static int refuse(void) { return errno = ENOSYS; }
static int wait_for_ever(void) { for (;;) pause(); }

static int query_device(void* unused, struct ibv_device_attr* limits) {
    *limits = (struct ibv_device_attr){.phys_port_cnt = 1, .max_qp = 1 << 16};
    return 0;
}

static int query_port(void* unused, uint8_t number, struct ibv_port_attr* port) {
    port->state = IBV_PORT_ACTIVE;
    port->link_layer = IBV_LINK_LAYER_ETHERNET;
    port->active_speed = 32, port->active_width = 2; /* 4 lanes of 25 Gbit/s */
    return 0;
}

int access(const char* path, int mode) {
    return strstr(path, "/sys/module/nvidia_peermem/") ? 0 : faccessat(AT_FDCWD, path, mode, 0);
}

EXPORT(ibv_get_device_list, list);
EXPORT(ibv_open_device, open_device);
EXPORT(ibv_query_device, query_device);
EXPORT(ibv_query_port, query_port);
EXPORT(ibv_get_async_event, wait_for_ever);
EXPORT(ibv_free_device_list, succeed);
EXPORT(ibv_close_device, succeed);
EXPORT(ibv_fork_init, succeed);
EXPORT(ibv_alloc_pd, open_device);
EXPORT(ibv_dealloc_pd, succeed);
EXPORT(ibv_get_device_name, refuse);
EXPORT(ibv_ack_async_event, refuse);
EXPORT(ibv_event_type_str, refuse);
EXPORT(ibv_query_gid, refuse);
EXPORT(ibv_query_qp, refuse);
EXPORT(ibv_reg_mr, refuse);
EXPORT(ibv_dereg_mr, refuse);
EXPORT(ibv_create_cq, refuse);
EXPORT(ibv_destroy_cq, refuse);
EXPORT(ibv_create_qp, refuse);
EXPORT(ibv_modify_qp, refuse);
EXPORT(ibv_destroy_qp, refuse);
