/* ZLUDA's driver. A CUstream is the HIP stream itself, or with STANDIN_WRAPPED_STREAMS
 * an object that an export table translates. It checks and counts PTX launches, but cannot run them;
 * with STANDIN_UNNAMED it is not recognised, so that none are made and every result is real. */
#include "standin.h"

enum { invalid_value = 1, invalid_ptx = 218, invalid_handle = 400, magic = 0x5a4c5544 };

int hipStreamCreateWithFlags(void **stream, unsigned flags);
int hipStreamDestroy(void *stream);
int hipMalloc(void **memory, size_t bytes);

typedef struct { long magic; void *hip; } Wrapper;
typedef struct { int status; void *hip; } Translation;

static Translation translate(Wrapper *stream) {
    if (!stream || !getenv("STANDIN_WRAPPED_STREAMS")) return (Translation){0, stream};
    return stream->magic == magic ? (Translation){0, stream->hip} : (Translation){invalid_handle, NULL};
}

void *standin_hip_stream(void *stream) { return translate(stream).hip; }

int cuGetExportTable(const void **table, const unsigned char *id) {
    static const struct { size_t bytes; Translation (*translate)(Wrapper *); } streams = {16, translate};
    ENTER();
    if (!getenv("STANDIN_WRAPPED_STREAMS") || memcmp(id, "\x70\xe1\xfa\xee\x26\x08\x40\x25\x82\xa7\xe0\xbc\xc1\x2e\xcc\x60", 16)) return invalid_value;
    *table = &streams;
    return 0;
}

int cuStreamCreate(void **stream, unsigned flags) {
    int status = hipStreamCreateWithFlags(stream, flags);
    if (getenv("STANDIN_WRAPPED_STREAMS")) *stream = memcpy(malloc(sizeof(Wrapper)), &(Wrapper){magic, *stream}, sizeof(Wrapper));
    return status;
}

int cuStreamDestroy_v2(void *stream) { return hipStreamDestroy(translate(stream).hip); }

static _Thread_local void *current, *previous;

int cuInit(unsigned flags) { return flags ? invalid_value : 0; }
int cuDriverGetVersion(int *version) { *version = 12080; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetName(char *name, int length, int device) { snprintf(name, length, "Stand-in GPU %d%s", device, getenv("STANDIN_UNNAMED") ? "" : " [ZLUDA]"); return 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = (void *)cuInit; return 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { return 0; }
int cuCtxGetCurrent(void **context) { *context = current; return 0; }
int cuCtxGetDevice(int *device) { *device = 0; return current ? 0 : 201; }
int cuCtxPushCurrent_v2(void *context) { previous = current, current = context; return 0; }
int cuCtxPopCurrent_v2(void **context) { *context = current, current = previous; return 0; }
int cuCtxSetCurrent(void *context) { current = context; return 0; }
int cuStreamSynchronize(void *stream) { return standin_knows(translate(stream).hip) ? 0 : invalid_handle; }
int cuMemAlloc_v2(void **memory, size_t bytes) { return hipMalloc(memory, bytes); }
int cuMemcpy(void *dst, const void *src, size_t bytes) { memcpy(dst, src, bytes); return 0; }
int cuMemcpyHtoD_v2(void *dst, const void *src, size_t bytes) { return cuMemcpy(dst, src, bytes); }
int cuMemcpyDtoH_v2(void *dst, const void *src, size_t bytes) { return cuMemcpy(dst, src, bytes); }
int cuCtxSynchronize(void) { return 0; }
int cuModuleUnload(void *module) { return 0; }
int cuFuncSetAttribute(void *function, int attribute, int value) { return 0; }
int cuModuleGetFunction(void **function, void *module, const char *name) { *function = module; return 0; }

/* It claims compute capability 8.8, as ZLUDA does. */
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    static const int values[128] = {[13] = 2000000, [16] = 48, [36] = 1000000, [37] = 256, [38] = 4 << 20, [75] = 8, [76] = 8, [97] = 64 << 10};
    *value = values[attribute & 127];
    return 0;
}

int cuModuleLoadData(void **module, const char *ptx) {
    ENTER();
    REQUIRE(strstr(ptx, ".target sm_52") && !strstr(ptx, "mma.") && !strstr(ptx, "cp.async"), invalid_ptx);
    *module = (void *)cuModuleLoadData;
    return 0;
}

int cuLaunchKernel(void *function, unsigned x, unsigned y, unsigned z, unsigned tx, unsigned ty, unsigned tz, unsigned shared, void *stream, void **parameters, void **extra) {
    ENTER();
    REQUIRE(function && current && (!stream || !getenv("STANDIN_WRAPPED_STREAMS") || !standin_knows(stream)), invalid_value);
    REQUIRE(!translate(stream).status && standin_knows(translate(stream).hip), invalid_handle);
    standin_use(translate(stream).hip);
    return 0;
}
