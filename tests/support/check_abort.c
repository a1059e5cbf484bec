/* Turns on the assertions of cext/base/check.pxd, for the fuzzers and the sanitizers. */

#include <stdio.h>
#include <stdlib.h>

int checks_enabled(void) { return 1; }

void check_failed(const char *invariant) {
    fprintf(stderr, "broken invariant: %s\n", invariant);
    abort();
}
