//go:build cgo

/* The core's entries. Go's threads do not survive a fork, so a child that
 * entered Go would hang: these turn it away first. */
#include <stdlib.h>
#ifndef _WIN32
#include <pthread.h>
#endif

#include "_cgo_export.h"
#include "call.h"

static int forked;

TENSLET_EXPORT int tenslet_open(const char *key) { return forked ? TENSLET_FORKED : tensletGoOpen((char *)key); }

TENSLET_EXPORT int tenslet_call(struct tenslet_call *call) {
    if (forked) return TENSLET_FORKED;
    tensletGoCall(call);
    return 0;
}

#ifndef _WIN32
static void note_fork(void) { forked = 1; }

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, note_fork); }

/* Not on Windows, which has ended Go's threads by the time it unloads a library. */
__attribute__((destructor)) static void write_report(void) {
    if (!forked && getenv("TENSLET_REPORT")) tensletGoExit();
}
#endif
