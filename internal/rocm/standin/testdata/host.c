/* The part of HIP that holds memory and runs kernels, on the host. */
#include "standin.h"

#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

enum { invalid_value = 1, invalid_image = 200 };

void *standin_reserve(size_t bytes) { return aligned_alloc(256, bytes); }
void standin_release_memory(void *memory) { free(memory); }

/* A code object is its size and then a shared library; see rtc.c. */
int hipModuleLoadData(void **module, const size_t *code) {
    ENTER();
    char path[] = "/tmp/standin-module-XXXXXX";
    int file = mkstemp(path);
    bool written = write(file, code + 1, *code) == (ssize_t)*code;
    *module = dlopen(path, RTLD_NOW | RTLD_NODELETE);
    close(file), unlink(path);
    if (!*module) fprintf(stderr, "stand-in: %s\n", dlerror());
    REQUIRE(written && *module, invalid_image);
    return 0;
}

int hipModuleUnload(void *module) { ENTER(); return dlclose(module); }

int hipModuleGetFunction(void **function, void *module, const char *name) {
    ENTER();
    REQUIRE(dlsym(module, name), invalid_value);
    *function = dlsym(module, "standin_launch");
    return 0;
}

int standin_run(void *function, unsigned blocks, unsigned threads, void **parameters) {
    static pthread_mutex_t running = PTHREAD_MUTEX_INITIALIZER; /* a kernel's indices are global */
    pthread_mutex_lock(&running);
    ((void (*)(unsigned, unsigned, void *))function)(blocks, threads, parameters[0]);
    pthread_mutex_unlock(&running);
    return 0;
}
