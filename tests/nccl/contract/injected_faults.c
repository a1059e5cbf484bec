/* Linked into the sanitized plugin with --wrap: fails one chosen call, and counts allocations. */

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>

static __thread long countdown;
static long allocations;

/* Makes this thread's n-th call from now fail. Returns how many calls the last count had to go. */
long injected_fail_at(long n) {
  long left = countdown;
  countdown = n;
  return left;
}

long injected_allocations(void) { return __atomic_load_n(&allocations, __ATOMIC_RELAXED); }

static void count(long change) { __atomic_add_fetch(&allocations, change, __ATOMIC_RELAXED); }

#define WRAP(type, name, failure, allocated, arguments, ...) \
  type __real_##name(__VA_ARGS__);                           \
  type __wrap_##name(__VA_ARGS__) {                          \
    if (countdown > 0 && --countdown == 0) {                 \
      errno = ENOMEM;                                        \
      return failure;                                        \
    }                                                        \
    type result = __real_##name arguments;                   \
    count(allocated);                                        \
    return result;                                           \
  }

WRAP(void*, malloc, NULL, result != NULL, (a), size_t a)
WRAP(void*, calloc, NULL, result != NULL, (a, b), size_t a, size_t b)
WRAP(void*, realloc, NULL, result != NULL && a == NULL, (a, b), void* a, size_t b)
WRAP(void*, aligned_alloc, NULL, result != NULL, (a, b), size_t a, size_t b)
WRAP(int, posix_memalign, ENOMEM, result == 0, (a, b, c), void** a, size_t b, size_t c)
WRAP(void*, mmap, MAP_FAILED, 0, (a, b, c, d, e, f), void* a, size_t b, int c, int d, int e, long f)
WRAP(int, socket, -1, 0, (a, b, c), int a, int b, int c)
WRAP(int, bind, -1, 0, (a, b, c), int a, void* b, socklen_t c)
WRAP(int, getsockname, -1, 0, (a, b, c), int a, void* b, socklen_t* c)
WRAP(int, getsockopt, -1, 0, (a, b, c, d, e), int a, int b, int c, void* d, socklen_t* e)
WRAP(int, setsockopt, -1, 0, (a, b, c, d, e), int a, int b, int c, void* d, socklen_t e)
WRAP(int, eventfd, -1, 0, (a, b), unsigned a, int b)
WRAP(int, epoll_create1, -1, 0, (a), int a)
WRAP(long, getrandom, -1, 0, (a, b, c), void* a, size_t b, unsigned c)
WRAP(long, sendmsg, -1, 0, (a, b, c), int a, void* b, int c)
WRAP(int, sendmmsg, -1, 0, (a, b, c, d), int a, void* b, unsigned c, int d)
WRAP(int, pthread_create, EAGAIN, 0, (a, b, c, d), void* a, void* b, void* c, void* d)

void __real_free(void* pointer);
void __wrap_free(void* pointer) {
  count(-(pointer != NULL));
  __real_free(pointer);
}
