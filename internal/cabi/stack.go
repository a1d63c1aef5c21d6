package cabi

// GrowStack gives the calling thread's goroutine a stack of 256 KB, which the
// core is built never to shrink. A signal handler that the host installs
// without SA_ONSTACK runs on that stack when it interrupts a call, and would
// overflow the few kilobytes that Go otherwise leaves.
func GrowStack() { descend(4, 0) }

// Stacks double, so five frames of 32 KB need the whole size.
//
//go:noinline
func descend(depth, i int) byte {
	var frame [32 << 10]byte
	if depth > 0 {
		frame[i] = descend(depth-1, i)
	}
	return frame[depth]
}
