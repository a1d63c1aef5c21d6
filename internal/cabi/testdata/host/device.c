/* Memory on the device that TENSLET_DEVICE names. */
#include <math.h>

#include "host.h"

bool on_gpu(void) {
    const char *device = getenv("TENSLET_DEVICE");
    return !device || strcmp(device, "cpu");
}

static void *driver, *context;

static void start_driver(void) {
    if (!(driver = dlopen("libcuda.so.1", RTLD_NOW))) FAIL("%s", dlerror());
    OK(((int (*)())dlsym(driver, "cuInit"))(0));
    OK(((int (*)())dlsym(driver, "cuDevicePrimaryCtxRetain"))(&context, 0));
}

/* A thread's first use makes the primary context its current one. */
void *driver_function(const char *name) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    static _Thread_local bool bound;
    pthread_once(&once, start_driver);
    if (!bound) OK(((int (*)())dlsym(driver, "cuCtxSetCurrent"))(context));
    bound = true;
    return dlsym(driver, name);
}

void *try_allocate(size_t bytes) {
    void *memory = NULL;
    return !on_gpu() ? malloc(bytes) : DRIVER(cuMemAlloc_v2, &memory, bytes) ? NULL : memory;
}

void release(void *memory) { on_gpu() ? OK(DRIVER(cuMemFree_v2, memory)) : free(memory); }

/* value must be 0, NaN or a normal number that the type holds exactly. */
static uint32_t bits_of(bool half, float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return !half || value == 0 ? bits : isnan(value) ? 0x7e00 : (bits >> 13) - ((127 - 15) << 10);
}

void fill(void *memory, size_t count, bool half, float value, void *stream) {
    uint32_t bits = bits_of(half, value);
    if (on_gpu())
        OK(half ? DRIVER(cuMemsetD16Async, memory, bits, count, stream) : DRIVER(cuMemsetD32Async, memory, bits, count, stream));
    else
        for (size_t i = 0; i < count; i++) half ? (((uint16_t *)memory)[i] = bits) : (((uint32_t *)memory)[i] = bits);
}

bool holds(const void *memory, size_t count, bool half, float value, void *stream) {
    void *copy = NULL;
    if (on_gpu()) {
        CHECK(copy = malloc(4 * count));
        OK(DRIVER(cuMemcpyDtoHAsync_v2, copy, memory, count * (half ? 2 : 4), stream));
        OK(DRIVER(cuStreamSynchronize, stream));
        memory = copy;
    }
    size_t i = 0;
    for (uint32_t bits = bits_of(half, value); i < count && (half ? ((const uint16_t *)memory)[i] : ((const uint32_t *)memory)[i]) == bits;) i++;
    free(copy);
    return i == count;
}
