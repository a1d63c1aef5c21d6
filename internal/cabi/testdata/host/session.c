#include <math.h>
#include <sys/wait.h>

#include "host.h"

/* The second is large enough for the CPU's helper threads. Both fit in buffers of 1 MB. */
const struct problem tiny = {1, 1, 5, 5, 1, 2, 2}, threaded = {2, 32, 24, 24, 64, 2, 2};

/* Makes all of a session but its handle, and so does not call the library. */
struct session prepare(struct library *l, size_t bytes) {
    enum { non_blocking = 1 };
    struct session s = {l, .buffers = {try_allocate(bytes), try_allocate(bytes), try_allocate(bytes), bytes}};
    CHECK(s.buffers.x && s.buffers.w && s.buffers.y);
    if (on_gpu()) OK(DRIVER(cuStreamCreate, &s.stream, non_blocking));
    return s;
}

struct session begin(struct library *l, size_t bytes) {
    struct session s = prepare(l, bytes);
    OK(l->create(l, &s.handle, s.stream));
    return s;
}

void end(struct session *s) {
    OK(s->library->destroy(s->library, s->handle));
    release(s->buffers.x), release(s->buffers.w), release(s->buffers.y);
    if (on_gpu()) OK(DRIVER(cuStreamDestroy_v2, s->stream));
}

static size_t pixels(struct problem p) { return (size_t)p.n * (p.h - p.r + 1) * (p.w - p.s + 1); }
static size_t depth(struct problem p) { return p.c * p.r * p.s; }

/* Fills x with a value, w with ones and y with NaNs. */
void stage(struct session *s, struct problem p, float x) {
    CHECK(4 * pixels(p) * depth(p) <= s->buffers.bytes && 4 * p.k * (pixels(p) + depth(p)) <= s->buffers.bytes);
    fill(s->buffers.x, pixels(p) * depth(p), p.half, x, s->stream);
    fill(s->buffers.w, p.k * depth(p), p.half, 1, s->stream);
    fill(s->buffers.y, p.k * pixels(p), p.half, NAN, s->stream);
}

int launch(struct session *s, struct problem p) { return s->library->convolve(s->library, s->handle, s->stream, p, s->buffers); }

bool is_right(struct session *s, struct problem p, float x) { return holds(s->buffers.y, p.k * pixels(p), p.half, x * depth(p), s->stream); }

void compute(struct session *s, struct problem p, float x) {
    stage(s, p, x);
    OK(launch(s, p));
    CHECK(is_right(s, p, x));
}

void use_once(struct library *l) {
    struct session s = begin(l, 1 << 20);
    compute(&s, tiny, 1), compute(&s, threaded, 2);
    end(&s);
}

/* Runs a function in a forked child, which then exits in the ordinary way. */
int wait_status(void (*child)(struct library *), struct library *l) {
    int status;
    pid_t pid = fork();
    if (pid == 0) {
        alarm(100); /* so that one that hangs does not outlive the test */
        child(l);
        exit(0);
    }
    CHECK(pid > 0 && waitpid(pid, &status, 0) == pid);
    return status;
}
