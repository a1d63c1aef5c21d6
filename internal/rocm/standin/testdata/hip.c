#include "standin.h"

#include <pthread.h>
#include <unistd.h>

enum { invalid_value = 1, out_of_memory = 2, invalid_device = 101, invalid_handle = 400, while_capturing = 900, relaxed = 2, most = 1 << 16 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct { const char *start; size_t bytes; } memories[most], streams[most];
static struct { const char *function; int count; } calls[256];
static const void *last_stream;
static _Thread_local int current, capture_mode;

static int tally(const char *function, int more) {
    int i = 0;
    pthread_mutex_lock(&lock);
    while (calls[i].function && calls[i].function != function) i++;
    if (!calls[i].function) for (i = 0; calls[i].function && strcmp(calls[i].function, function);) i++;
    if (more) calls[i].function = function;
    int count = calls[i].count += more;
    pthread_mutex_unlock(&lock);
    return count;
}

int standin_count(const char *function) { return tally(function, 0); }

int standin_enter(const char *function) {
    const char *wanted = getenv("STANDIN_FAIL");
    tally(function, 1);
    if (!wanted) return 0;
    size_t length = strcspn(wanted, "*:");
    return !strncmp(wanted, function, length) && (wanted[length] == '*' || !function[length]) ? atoi(strchr(wanted, ':') + 1) : 0;
}

int standin_release(void) { return getenv("STANDIN_RELEASE") ? atoi(getenv("STANDIN_RELEASE")) : RELEASE; }

bool standin_capturing(void) { return getenv("STANDIN_CAPTURING"); }

bool standin_may_allocate(void) { return !standin_capturing() || capture_mode == relaxed; }

bool standin_use(const void *stream) { return (last_stream = stream) ? standin_knows(stream) : !getenv("STANDIN_NO_NULL_STREAM"); }
const void *standin_last_stream(void) { return last_stream; }

/* A list has no gaps: the last entry takes the place of one that is removed. */
typedef __typeof__(memories[0]) Range;

static void *add(Range *list, size_t bytes) {
    char *start = bytes >> 40 ? NULL : standin_reserve(bytes + 255 - (bytes + 255) % 256);
    pthread_mutex_lock(&lock);
    while (list->start) list++;
    if (start) *list = (Range){memset(start, 0xff, bytes), bytes};
    pthread_mutex_unlock(&lock);
    return start;
}

static bool find(Range *list, const char *start, size_t bytes, bool remove) {
    pthread_mutex_lock(&lock);
    while (list->start && !(remove ? start == list->start : start >= list->start && start + bytes <= list->start + list->bytes)) list++;
    bool found = list->start;
    if (found && remove) {
        Range *last = list;
        while (last[1].start) last++;
        *list = *last, last->start = NULL;
        standin_release_memory((void *)start);
    }
    pthread_mutex_unlock(&lock);
    return found;
}

void *standin_allocation(const void *address, size_t *bytes) {
    Range *list = memories;
    pthread_mutex_lock(&lock);
    while (list->start && (uintptr_t)address - (uintptr_t)list->start >= list->bytes) list++;
    Range found = *list;
    pthread_mutex_unlock(&lock);
    /* Managed memory that a kernel reaches is on the main thread's stack, whose callers' part stays as it is during a launch. */
    extern char *__libc_stack_end;
    const char *callers = (char *)(((uintptr_t)__builtin_frame_address(0) + 4096) & -256);
    if (getenv("STANDIN_MANAGED") && gettid() == getpid() && (char *)address >= callers && (char *)address < __libc_stack_end) found = (Range){callers, __libc_stack_end - callers};
    *bytes = found.bytes;
    return (void *)found.start;
}

bool standin_allocated(const void *start, size_t bytes) { return find(memories, start, bytes, false); }
bool standin_owns(const void *start, size_t bytes) { return standin_allocated(start, bytes) || (start && getenv("STANDIN_MANAGED")); }
bool standin_knows(const void *stream) { return !stream || find((Range *)streams, stream, 1, false); }

typedef struct { long epoch; bool searches; } Stream;
static Stream null_stream;
static Stream *state_of(const void *stream) { return stream ? (Stream *)stream : &null_stream; }
static void synchronise(void *stream) { static _Atomic long epochs; state_of(stream)->epoch = ++epochs; }

bool standin_claim(Claim *claim, const void *stream) {
    bool free = !claim->epoch || claim->stream == stream || !standin_knows(claim->stream) || claim->epoch != state_of(claim->stream)->epoch + 1;
    *claim = (Claim){stream, state_of(stream)->epoch + 1};
    return free;
}

static _Thread_local double now;
void standin_spend(double time) { now += time; }
void standin_search_on(void *stream) { state_of(stream)->searches = true; }
bool standin_searches(const void *stream) { return state_of(stream)->searches; }
bool standin_only_timed(const void *stream) { return standin_searches(stream) && !getenv("STANDIN_RUN_SEARCHES"); }

int hipRuntimeGetVersion(int *version) { ENTER(); *version = standin_release() * 10000000 + 200001; return 0; }
int hipGetDeviceCount(int *count) { ENTER(); *count = 2; return 0; }
int hipGetDevice(int *device) { *device = current; return 0; }
int hipSetDevice(int device) { ENTER(); REQUIRE(device == 0 || device == 1, invalid_device); current = device; return 0; }
int hipDeviceGetName(char *name, int length, int device) { ENTER(); snprintf(name, length, "Stand-in GPU %d", device); return 0; }
int hipDeviceGetAttribute(int *value, int attribute, int device) {
    enum { multiprocessor_count = 63 };
    ENTER();
    REQUIRE(attribute == multiprocessor_count, invalid_value);
    *value = device ? 48 : 104;
    return 0;
}
int hipGetDevicePropertiesR0600(char *properties, int device) {
    enum { bytes = 1472, architecture_at = 1160 };
    ENTER();
    memset(properties, 0, bytes), strcpy(properties, "Not a gfx803"), strcpy(properties + architecture_at, device ? "gfx1100" : "gfx90a:sramecc+:xnack-");
    return 0;
}
int hipDeviceSynchronize(void) { ENTER(); return 0; }
int hipMalloc(void **memory, size_t bytes) { ENTER(); REQUIRE(standin_may_allocate(), while_capturing); return (*memory = add(memories, bytes)) ? 0 : out_of_memory; }
int hipFree(void *memory) { ENTER(); REQUIRE(standin_may_allocate(), while_capturing); REQUIRE(find(memories, memory, 0, true), invalid_value); return 0; }

int hipMemcpyAsync(void *dst, const void *src, size_t bytes, int kind, void *stream) {
    ENTER();
    REQUIRE(standin_knows(stream), invalid_handle);
    REQUIRE(kind >= 1 && kind <= 3 && (kind == 2 ? !standin_allocated(dst, bytes) : standin_owns(dst, bytes)), invalid_value);
    REQUIRE(kind == 1 ? !standin_allocated(src, bytes) : standin_owns(src, bytes), invalid_value);
    memcpy(dst, src, bytes);
    return 0;
}

int hipStreamCreateWithFlags(void **stream, unsigned flags) { ENTER(); REQUIRE(flags <= 1, invalid_value); synchronise(*stream = memset(add((Range *)streams, sizeof(Stream)), 0, sizeof(Stream))); return 0; }
int hipStreamDestroy(void *stream) { ENTER(); REQUIRE(find((Range *)streams, stream, 0, true), invalid_handle); return 0; }
int hipStreamSynchronize(void *stream) { ENTER(); REQUIRE(!standin_capturing(), while_capturing); REQUIRE(standin_knows(stream), invalid_handle); synchronise(stream); return 0; }
int hipThreadExchangeStreamCaptureMode(int *mode) { int old = capture_mode; capture_mode = *mode, *mode = old; return 0; }
int hipStreamIsCapturing(void *stream, int *status) { ENTER(); REQUIRE(standin_knows(stream), invalid_handle); *status = standin_capturing(); return 0; }

int hipEventCreate(double **event) { ENTER(); *event = calloc(1, sizeof **event); return 0; }
int hipEventDestroy(double *event) { ENTER(); free(event); return 0; }
int hipEventRecord(double *event, void *stream) { ENTER(); REQUIRE(standin_knows(stream), invalid_handle); *event = now += 0.001; return 0; }
int hipEventSynchronize(double *event) { ENTER(); REQUIRE(event, invalid_handle); return 0; }
int hipEventElapsedTime(float *milliseconds, double *start, double *stop) { ENTER(); *milliseconds = *stop - *start; return 0; }

int hipModuleLaunchKernel(void *function, unsigned blocks, unsigned y, unsigned z, unsigned threads, unsigned ty, unsigned tz,
                          unsigned shared, void *stream, void **parameters, void **extra) {
    ENTER();
    REQUIRE(standin_use(stream), invalid_handle);
    REQUIRE(blocks && threads && threads <= 1024 && (uint64_t)blocks * threads <= UINT32_MAX && y * z * ty * tz == 1 && !shared && parameters && !extra, invalid_value);
    return standin_run(function, blocks, threads, parameters, standin_only_timed(stream));
}

/* STANDIN_TALLY lists at exit the functions that were called. */
__attribute__((destructor)) static void report(void) {
    for (int i = 0; getenv("STANDIN_TALLY") && calls[i].function; i++) fprintf(stderr, "called %s %d times\n", calls[i].function, calls[i].count);
}
