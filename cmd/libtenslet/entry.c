//go:build cgo

/* The core's entries. Go's threads do not survive a fork, so a child that
 * entered Go would hang: these turn it away first. */
#include "_cgo_export.h"
#include "call.h"
#include "floats.h"
#include "guest.h"

TENSLET_EXPORT int tenslet_open(const char *key) {
    uint64_t modes = use_default_floats();
    int library = tenslet_arrive() ? tensletGoOpen((char *)key) : TENSLET_FORKED;
    restore_floats(modes);
    return library;
}

TENSLET_EXPORT int tenslet_call(struct tenslet_call *call) {
    uint64_t modes = use_default_floats();
    bool arrived = tenslet_arrive();
    if (arrived) tensletGoCall(call);
    restore_floats(modes);
    return arrived ? 0 : TENSLET_FORKED;
}
