/* The host's signals, limits, arithmetic and environment stay its own. */
#include "host.h"

#include <fenv.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>

static atomic_int caught[NSIG];
static char *guarded_page;

/* Like one that logs, it takes a good deal of stack. A fault in the guarded page opens it, as a garbage collector's handler would. */
static void note(int number) {
    volatile char line[8192];
    for (size_t i = 0; i < sizeof line; i++) line[i] = 0xa5;
    if (number == SIGSEGV) OK(mprotect(guarded_page, 1, PROT_READ | PROT_WRITE));
    caught[number]++;
}

static const int handled[] = {SIGINT, SIGTERM, SIGUSR1, SIGPIPE, SIGURG, SIGCHLD, SIGPROF, SIGSEGV};

/* signal() does not ask for an alternate stack, which is what Go's runtime wants of other handlers. */
static void install_handlers(void) {
    for (int i = 0; i < COUNT(handled); i++) signal(handled[i], note);
}

static void check_handlers(void) {
    CHECK((guarded_page = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) != MAP_FAILED);
    for (int i = 0; i < COUNT(handled); i++) {
        if (caught[handled[i]]) FAIL("a stray %s arrived", strsignal(handled[i]));
        if (handled[i] == SIGSEGV)
            *(volatile char *)guarded_page = 1;
        else
            raise(handled[i]);
        if (atomic_exchange(&caught[handled[i]], 0) != 1) FAIL("the handler of %s did not run", strsignal(handled[i]));
    }
}

static atomic_bool calm;

static void *pelt(void *target) {
    for (; !calm; usleep(50)) pthread_kill(*(pthread_t *)target, SIGUSR1);
    return NULL;
}

/* New shapes make garbage, so that the collector runs too. */
static void compute_under_signals(struct library *l) {
    pthread_t self = pthread_self(), sender;
    struct session s = begin(l, 1 << 20);
    OK(pthread_create(&sender, NULL, pelt, &self));
    for (int i = 0; i < 300 || caught[SIGUSR1] < 300; i++) compute(&s, (struct problem){1, 8, 4, 4 + i % 1000, 8, 2, 2}, 1 + i % 7);
    calm = true;
    OK(pthread_join(sender, NULL));
    end(&s);
    caught[SIGUSR1] = 0;
}

void handlers_before(struct library *l) {
    install_handlers();
    compute_under_signals(l);
    check_handlers();
}

void handlers_after(struct library *l) {
    use_once(l);
    install_handlers();
    compute_under_signals(l);
    check_handlers();
}

static bool is_fault(int number) { return number == SIGSEGV || number == SIGBUS || number == SIGFPE; }

void state_kept(struct library *l) {
    struct sigaction before[NSIG], after;
    struct rlimit files;
    sigset_t mask, mask_after;
    if (on_gpu()) OK(DRIVER(cuCtxSynchronize)); /* the driver raises the limit on files for itself */
    OK(getrlimit(RLIMIT_NOFILE, &files));
    files.rlim_cur = 512;
    OK(setrlimit(RLIMIT_NOFILE, &files));
    signal(SIGPIPE, SIG_IGN);
    sigemptyset(&mask), sigaddset(&mask, SIGCHLD), sigaddset(&mask, SIGPROF), sigaddset(&mask, SIGHUP);
    OK(pthread_sigmask(SIG_SETMASK, &mask, NULL));
    for (int number = 1; number < 32; number++) OK(sigaction(number, NULL, &before[number]));

    use_once(l);

    OK(getrlimit(RLIMIT_NOFILE, &files));
    CHECK(files.rlim_cur == 512);
    OK(pthread_sigmask(SIG_SETMASK, NULL, &mask_after));
    for (int number = 1; number < 32; number++) {
        OK(sigaction(number, NULL, &after));
        if (!is_fault(number) && after.sa_handler != before[number].sa_handler) FAIL("the handler of %s has changed", strsignal(number));
        if (sigismember(&mask, number) != sigismember(&mask_after, number)) FAIL("the mask of %s has changed", strsignal(number));
    }
}

/* A signal that the host blocks after its first call must wait for it, and not end the process on one of the library's threads. */
void signal_wait(struct library *l) {
    sigset_t mask;
    int number;
    use_once(l);
    sigemptyset(&mask), sigaddset(&mask, SIGTERM);
    OK(pthread_sigmask(SIG_BLOCK, &mask, NULL));
    OK(kill(getpid(), SIGTERM));
    use_once(l);
    OK(sigwait(&mask, &number));
}

static void fault(struct library *l) {
    OK(setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}));
    *(volatile char *)mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) = 1;
}

static void use_and_fault(struct library *l) { use_once(l), fault(l); }

/* The host's own crash, and that of a child forked later, is still a plain segmentation fault. */
void crash(struct library *l) {
    int status = wait_status(use_and_fault, l);
    CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV);
    use_once(l);
    status = wait_status(fault, l);
    CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV);
}

/* A host that ignores SIGPIPE survives a log that nobody reads. */
void closed_log(struct library *l) {
    int ends[2];
    signal(SIGPIPE, SIG_IGN);
    OK(setenv("TENSLET_LOG", "info", 1));
    OK(pipe(ends));
    CHECK(dup2(ends[1], STDERR_FILENO) >= 0);
    OK(close(ends[0]));
    use_once(l);
}

/* On the CPU, data that cannot be read is a status, on whichever thread meets it. */
void bad_pointer(struct library *l) {
    struct session s = begin(l, 1 << 20), bad = s;
    CHECK((bad.buffers.x = mmap(NULL, 1 << 20, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) != MAP_FAILED);
    for (int i = 0; i < 20; i++) {
        compute(&s, threaded, 1);
        CHECK(launch(&bad, i % 2 ? tiny : threaded) != 0);
    }
    end(&s);
}

/* What the host sets before its first call counts, even for settings that the core reads as it starts. */
void late_environment(struct library *l) {
    OK(unsetenv("TENSLET_THREADS"));
    OK(setenv("TENSLET_CPU_ISA", "portable", 1));
    OK(setenv("TENSLET_LOG", "info", 1));
    use_once(l);
}

/* The host rounds upwards and traps on overflow. The CPU's sums, of 1 + 2^-30 and of two huge numbers, do neither. */
void float_modes(struct library *l) {
    const struct problem pair = {1, 2, 1, 1, 1, 1, 1};
    const float terms[][2] = {{1, 0x1p-30f}, {0x1p127f, 0x1p127f}}, sums[] = {1, __builtin_inff()};
    OK(fesetround(FE_UPWARD));
    feenableexcept(FE_OVERFLOW | FE_DIVBYZERO);
    struct session s = begin(l, 1 << 20);
    for (int i = 0; i < COUNT(sums); i++) {
        stage(&s, pair, 0);
        memcpy(s.buffers.x, terms[i], sizeof terms[i]);
        OK(launch(&s, pair));
        CHECK(holds(s.buffers.y, 1, false, sums[i], NULL));
    }
    stage(&s, threaded, 0x1p127f);
    OK(launch(&s, threaded));
    volatile float one = 1;
    CHECK(one + terms[0][1] > 1);
    end(&s);
}
