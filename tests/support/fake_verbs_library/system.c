// The NICs' part of /sys, and the memlock limit.

#include <dlfcn.h>
#include <glob.h>
#include <stdarg.h>
#include <sys/resource.h>

#include "state.h"

// No limit applies unless the test sets one, in bytes.
int getrlimit64(__rlimit_resource_t resource, struct rlimit64 *limit) {
    const char *bytes = getenv("FAKE_VERBS_MEMLOCK");
    if (resource != RLIMIT_MEMLOCK) return prlimit64(0, resource, NULL, limit);
    limit->rlim_cur = limit->rlim_max = bytes ? strtoull(bytes, NULL, 10) : RLIM64_INFINITY;
    return 0;
}
int getrlimit(__rlimit_resource_t resource, struct rlimit *limit) {
    return getrlimit64(resource, (struct rlimit64 *)limit);
}

bool pin(int64_t bytes) {
    static _Atomic uint64_t pinned;
    struct rlimit64 limit;
    getrlimit64(RLIMIT_MEMLOCK, &limit);
    if ((pinned += bytes) <= limit.rlim_cur || bytes <= 0) return true;
    return pinned -= bytes, false;
}

static const char *redirect(const char *path, char *moved) {
    const char *folder = getenv("FAKE_VERBS");
    const char *roots[] = {
        "/sys/class/infiniband", "/sys/kernel/mm/memory_peers", "/sys/module/nvidia_peermem",
        "/sys/class/net/fake"};
    for (int i = 0; folder && i < 4; i++)
        if (strncmp(path, roots[i], strlen(roots[i])) == 0)
            return snprintf(moved, PATH_MAX, "%s%s", folder, path), moved;
    return path;
}

#define REDIRECTED(name, ...) \
    char moved[PATH_MAX]; \
    return ((__typeof__(&name))dlsym(RTLD_NEXT, #name))(redirect(path, moved), __VA_ARGS__)
#define OPEN(name) \
    int name(const char *path, int flags, ...) { \
        va_list rest; \
        va_start(rest, flags); \
        int mode = va_arg(rest, int); \
        va_end(rest); \
        REDIRECTED(name, flags, mode); \
    }
OPEN(open)
OPEN(open64)
ssize_t readlink(const char *path, char *to, size_t size) { REDIRECTED(readlink, to, size); }
int glob64(const char *path, int flags, int (*fail)(const char *, int), glob64_t *found) {
    REDIRECTED(glob64, flags, fail, found);
}
char *realpath(const char *path, char *to) { REDIRECTED(realpath, to); }
char *__realpath_chk(const char *path, char *to, size_t size) { return realpath(path, to); }
