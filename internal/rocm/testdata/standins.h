/* A client's own use of the stand-ins, which it finds as tenslet does. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int (*hipMalloc)(void **, size_t), (*exchange_capture_mode)(int *), (*standin_count)(const char *);
static void *(*standin_last_stream)(void), *hip_stream;

/* It may be called while a graph is being captured. */
static inline void allocate(void **memory, size_t bytes) {
    int mode = 2; /* relaxed */
    exchange_capture_mode(&mode), hipMalloc(memory, bytes), exchange_capture_mode(&mode);
}

static void *open_in_rocm(const char *name, int version) {
    char path[4096];
    snprintf(path, sizeof path, "%s/lib/%s.so.%d", getenv("ROCM_PATH"), name, version);
    return dlopen(path, RTLD_NOW);
}

/* Returns a stream of ZLUDA's, or the kind that STREAM names: null, hip or foreign. */
static void *open_standins(void) {
    void *hip = open_in_rocm("libamdhip64", 7) ?: open_in_rocm("libamdhip64", 6), *stream;
    hipMalloc = dlsym(hip, "hipMalloc"), standin_count = dlsym(hip, "standin_count"), standin_last_stream = dlsym(hip, "standin_last_stream");
    exchange_capture_mode = dlsym(hip, "hipThreadExchangeStreamCaptureMode");
    const char *kind = getenv("STREAM");
    if (kind && !strcmp(kind, "hip")) ((int (*)(void **, unsigned))dlsym(hip, "hipStreamCreateWithFlags"))(&hip_stream, 1);
    if (kind) return strcmp(kind, "foreign") ? hip_stream : calloc(1, 64);
    void *driver = dlopen("libcuda.so.1", RTLD_NOW), *context;
    ((int (*)(void **, int))dlsym(driver, "cuDevicePrimaryCtxRetain"))(&context, 0);
    ((int (*)(void *))dlsym(driver, "cuCtxSetCurrent"))(context);
    ((int (*)(void **, unsigned))dlsym(driver, "cuStreamCreate"))(&stream, 1);
    hip_stream = ((void *(*)(void *))dlsym(driver, "standin_hip_stream"))(stream);
    return stream;
}
