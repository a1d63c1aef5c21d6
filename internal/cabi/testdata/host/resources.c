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
static const struct problem of_512_gigabytes = {8192, 256, 256, 256, 1, 1, 1};

/* The library is asked for more memory than there is, and then for what there is, again and again. */
void overreach(struct library *l) {
    struct session s = begin(l, MB);
    compute(&s, threaded, 1);
    if (!on_gpu()) allow_address_space(240 * MB);
    for (int i = 0; i < 3; i++) {
        CHECK(l->search_alone(l, s.handle, on_gpu() ? of_512_gigabytes : of_megabytes(200)) == l->out_of_memory);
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

/* The host leaves room for little more than the stacks of a few threads, and later gives it back. */
void starved(struct library *l) {
    struct session s = begin(l, MB);
    compute(&s, tiny, 1);
    allow_address_space(32 * MB);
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

/* On an empty cache, 200 lengths need no search, and only the few that start a new alignment or range of sizes compile anything. */
void new_shapes(struct library *l) {
    enum { lengths = 200, most_stalls = 8 };
    struct session s = begin(l, 4 * MB);
    int stalls = 0;
    double total = 0;
    for (int length = 1000; length < 1000 + lengths; length++) {
        struct problem p = {1, 128, 1, length, 16, 1, 3};
        size_t kernels = cache_entries("code");
        double start = seconds();
        compute(&s, p, 2);
        if (l->normalise) {
            OK(l->normalise(l, s.handle, p, s.buffers));
            CHECK(holds(s.buffers.y, p.c * length, false, 1, s.stream));
        }
        if (cache_entries("code") > kernels)
            stalls++;
        else
            total += seconds() - start;
    }
    printf("%s: %d lengths compiled; each other took %.2f ms with its work and check\n", l->name, stalls, total * 1e3 / (lengths - stalls));
    CHECK(stalls <= most_stalls && cache_entries("tune") == 0);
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
    OK(setenv("CUDA_CACHE_DISABLE", "1", 1)); /* the driver's own cache takes no such care */
    OK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){16, 16}));
    search(l);
}

static size_t device_bytes(void) {
    size_t available = 0, total = 0;
    if (on_gpu()) OK(DRIVER(cuMemGetInfo_v2, &available, &total));
    return total - available;
}

enum { calls = 1000000, calls_per_shape = 25, calls_per_handle = 1000 };
static pthread_barrier_t in_step;
static size_t most_host[2], most_device[2];

/* Every 25th call has a new shape, and every 1000th a new handle and stream. */
static void *soak(void *library) {
    for (int i = 0; i < calls;) {
        struct session s = begin(library, MB);
        for (int stop = i + calls_per_handle; i < stop; i += calls_per_shape) {
            int shape = i / calls_per_shape * 7919 % (calls / calls_per_shape); /* so that both halves have the same sizes */
            struct problem p = {1 + shape % 2, 1 + shape / 2 % 8, 2 + shape / 16 % 5, 2 + shape / 80 % 25, 1 + shape / 2000, 2, 2};
            stage(&s, p, 1 + shape % 7);
            for (int repeat = 0; repeat < calls_per_shape; repeat++) OK(launch(&s, p));
            CHECK(is_right(&s, p, 1 + shape % 7));
        }
        if (pthread_barrier_wait(&in_step) == PTHREAD_BARRIER_SERIAL_THREAD) {
            size_t host = process_bytes("VmRSS"), device = device_bytes(), half = i > calls / 2;
            if (host > most_host[half]) most_host[half] = host;
            if (device > most_device[half]) most_device[half] = device;
        }
        pthread_barrier_wait(&in_step);
        end(&s);
    }
    return NULL;
}

/* All three libraries make a million calls each, side by side, on a device that
 * nothing else is using. Their caches of plans fill in the first half. Memory is
 * the most of each half's samples, since it rises and falls with garbage collection. */
void million_calls(struct library *unused) {
    struct library *libraries[] = {&miopen, &cudnn, &cublaslt};
    pthread_t threads[COUNT(libraries)];
    size_t before = device_bytes();
    double start = seconds();
    pthread_barrier_init(&in_step, NULL, COUNT(libraries));
    for (int i = 0; i < COUNT(libraries); i++) load(libraries[i]), OK(pthread_create(&threads[i], NULL, soak, libraries[i]));
    for (int i = 0; i < COUNT(libraries); i++) OK(pthread_join(threads[i], NULL));
    printf("%.0f s; most in each half: host %zu and %zu MB, device %zu and %zu MB, from %zu\n", seconds() - start,
           most_host[0] / MB, most_host[1] / MB, most_device[0] / MB, most_device[1] / MB, before / MB);
    CHECK(most_host[1] <= most_host[0] + most_host[0] / 10 && most_device[1] <= most_device[0] + 4 * MB);
}
