//go:build cgo

/* The core's entries. Go's threads do not survive a fork, so a child that
 * entered Go would hang: these turn it away first. */
#include "_cgo_export.h"
#include "call.h"
#include "guest.h"

TENSLET_EXPORT int tenslet_open(const char *key) { return tenslet_arrive() ? tensletGoOpen((char *)key) : TENSLET_FORKED; }

TENSLET_EXPORT int tenslet_call(struct tenslet_call *call) {
    if (!tenslet_arrive()) return TENSLET_FORKED;
    tensletGoCall(call);
    return 0;
}
