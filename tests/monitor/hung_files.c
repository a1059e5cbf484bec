/* A library to preload. While the file that HUNG_WHILE names exists, the calls that make, replace
   or remove reports in "hung-folder" do not return, as on a hung file system. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define HANGS(name, ...)                                                          \
    while (strstr(path, "hung-folder") && access(getenv("HUNG_WHILE"), F_OK) == 0) \
        usleep(10000);                                                            \
    return ((__typeof__(&name))dlsym(RTLD_NEXT, #name))(__VA_ARGS__)

int mkdir(const char* path, mode_t mode) { HANGS(mkdir, path, mode); }
int rename(const char* path, const char* to) { HANGS(rename, path, to); }
int unlink(const char* path) { HANGS(unlink, path); }
