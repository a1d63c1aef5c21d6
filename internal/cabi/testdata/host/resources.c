/* Memory, the caches' folder, and changing shapes. */
#include <glob.h>
#include <sys/resource.h>
#include <time.h>

#include "host.h"

#define MB ((size_t)1 << 20)

/* Reads a size, such as VmRSS, from the process's status. */
static size_t process_bytes(const char *field) {
    char text[8192] = {0};
    FILE *status = fopen("/proc/self/status", "r");
    CHECK(status && fread(text, 1, sizeof text - 1, status) && strstr(text, field));
    fclose(status);
    return 1024 * atol(strstr(text, field) + strlen(field) + 1);
}

static void allow_address_space(rlim_t more) {
    struct rlimit limit;
    OK(getrlimit(RLIMIT_AS, &limit));
    limit.rlim_cur = more == RLIM_INFINITY ? limit.rlim_max : process_bytes("VmSize") + more;
    OK(setrlimit(RLIMIT_AS, &limit));
}

static struct problem of_megabytes(int size) { return (struct problem){size, 4, 256, 256, 1, 1, 1}; }

/* The library is asked for more memory than there is, and then for what there is, again and again. */
void overreach(struct library *l) {
    struct session s = begin(l, MB);
    compute(&s, threaded, 1);
    if (!on_gpu()) allow_address_space(240 * MB);
    for (int i = 0; i < 3; i++) {
        CHECK(l->search_alone(l, s.handle, of_megabytes(on_gpu() ? 1 << 18 : 200)) == l->out_of_memory);
        OK(l->search_alone(l, s.handle, of_megabytes(8 + i)));
    }
    compute(&s, threaded, 2);
    end(&s);
}

/* Each new problem either is computed or is refused for want of memory. */
static int refusals_among_new_problems(struct session *s, int count) {
    int refusals = 0;
    for (int i = 0; i < count; i++) {
        struct problem p = {1, 16, 16, 16 + i % 50, 16 + i / 50, 3, 3, .half = i % 2};
        stage(s, p, 1);
        int status = launch(s, p);
        CHECK(status == s->library->out_of_memory || (status == 0 && is_right(s, p, 1)));
        refusals += status != 0;
    }
    return refusals;
}

/* The host leaves only a few megabytes of address space, and later gives it back. */
void starved(struct library *l) {
    struct session s = begin(l, MB);
    compute(&s, tiny, 1);
    allow_address_space(4 * MB);
    CHECK(refusals_among_new_problems(&s, 200) > 0);
    compute(&s, tiny, 2);
    allow_address_space(RLIM_INFINITY);
    CHECK(refusals_among_new_problems(&s, 10) == 0);
    end(&s);
}

/* The first call either works or is refused, under any limit; one that was refused can be made again. */
static size_t first_allowance;

static void start_within_allowance(struct library *l) {
    void *handle;
    allow_address_space(first_allowance);
    int status = l->create(l, &handle, NULL);
    CHECK(status == 0 || status == l->unavailable);
    allow_address_space(RLIM_INFINITY);
    use_once(l);
}

void starved_at_first(struct library *l) {
    for (first_allowance = 8 * MB; first_allowance < 3000 * MB; first_allowance += 100 * MB + first_allowance / 4) OK(wait_status(start_within_allowance, l));
}

/* The host takes all of the GPU's memory, so that even a kernel may not load. */
void full_device(struct library *l) {
    static void *taken[4096];
    int count = 0;
    struct session s = begin(l, MB);
    stage(&s, tiny, 1), stage(&s, (struct problem){1, 1, 2, 2, 1, 1, 1, .half = true}, 1);
    for (size_t bytes = 1024 * MB; bytes >= 512; bytes /= 2)
        while (count < COUNT(taken) && (taken[count] = try_allocate(bytes))) count++;
    printf("%s: %d of 4 problems were refused on a full device\n", l->name, refusals_among_new_problems(&s, 4));
    if (l->search_alone) CHECK(l->search_alone(l, s.handle, of_megabytes(20)) == l->out_of_memory);
    while (count) release(taken[--count]);
    CHECK(refusals_among_new_problems(&s, 4) == 0);
    end(&s);
}

static size_t cache_entries(const char *folder) {
    char pattern[4096];
    glob_t found = {0};
    snprintf(pattern, sizeof pattern, "%s/%s-v*/*", getenv("TENSLET_CACHE_DIR"), folder);
    glob(pattern, 0, NULL, &found);
    size_t count = found.gl_pathc;
    globfree(&found);
    return count;
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + 1e-9 * now.tv_nsec;
}

/* On an empty cache, 200 lengths need no search, and no kernel after the first few, which differ in alignment. */
void new_shapes(struct library *l) {
    enum { first = 1000, warm = first + 16, last = first + 200 };
    struct session s = begin(l, 4 * MB);
    size_t kernels = 0;
    double start = 0;
    for (int length = first; length < last; length++) {
        struct problem p = {1, 128, 1, length, 16, 1, 3};
        if (length == warm) kernels = cache_entries("code"), start = seconds();
        compute(&s, p, 2);
        if (!l->normalise) continue;
        OK(l->normalise(l, s.handle, p, s.buffers));
        CHECK(holds(s.buffers.y, p.c * length, false, 1, s.stream));
    }
    printf("%s: a new length takes %.2f ms with its work and check; %zu kernels, then %zu\n", l->name, (seconds() - start) * 1e3 / (last - warm), kernels, cache_entries("code"));
    CHECK(cache_entries("code") == kernels && cache_entries("tune") == 0);
    end(&s);
}

/* It stores or reads a ranking and, on a GPU, kernels. */
void search(struct library *l) {
    struct session s = begin(l, 8 * MB);
    compute(&s, (struct problem){20, 2, 50, 50, 28, 3, 3, .search = true}, 1);
    end(&s);
}

/* Under `ulimit -f`, a write past the limit ends a process that does not ignore SIGXFSZ. */
void file_limit(struct library *l) {
    OK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){16, 16}));
    search(l);
}

static size_t device_bytes(void) {
    size_t available = 0, total = 0;
    if (on_gpu()) OK(DRIVER(cuMemGetInfo_v2, &available, &total));
    return total - available;
}

/* Every 25th call has a new shape, and every 1000th a new handle and stream. The
 * caches of plans are full after the first tenth. Memory is taken as the
 * greatest of each half's samples, since it rises and falls with garbage collection. */
void million_calls(struct library *l) {
    enum { calls = 1000000, calls_per_shape = 25, calls_per_handle = 1000 };
    size_t host[2] = {0}, device[2] = {0};
    double start = seconds();
    for (int i = 0; i < calls;) {
        struct session s = begin(l, MB);
        for (int stop = i + calls_per_handle; i < stop; i += calls_per_shape) {
            int shape = i / calls_per_shape;
            struct problem p = {1 + shape % 2, 1 + shape / 2 % 8, 2 + shape / 16 % 5, 2 + shape / 80 % 25, 1 + shape / 2000, 2, 2};
            stage(&s, p, 1 + shape % 7);
            for (int repeat = 0; repeat < calls_per_shape; repeat++) OK(launch(&s, p));
            CHECK(is_right(&s, p, 1 + shape % 7));
        }
        size_t host_now = process_bytes("VmRSS"), device_now = device_bytes(), half = i > calls / 2;
        if (host_now > host[half]) host[half] = host_now;
        if (device_now > device[half]) device[half] = device_now;
        end(&s);
    }
    printf("%s: %d calls in %.1f s; host %zu MB then %zu MB; device %zu MB then %zu MB\n", l->name, calls, seconds() - start,
           host[0] / MB, host[1] / MB, device[0] / MB, device[1] / MB);
    CHECK(host[1] <= host[0] + host[0] / 10 && device[1] <= device[0] + 4 * MB);
}
