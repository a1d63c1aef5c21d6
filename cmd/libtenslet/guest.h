#ifndef TENSLET_GUEST_H
#define TENSLET_GUEST_H

#include <stdbool.h>

/* Readies the calling thread to enter Go, and returns false in a forked child, where it cannot. */
#ifdef _WIN32
static inline bool tenslet_arrive(void) { return true; }
#else
__attribute__((visibility("hidden"))) bool tenslet_arrive(void);
#endif

#endif
