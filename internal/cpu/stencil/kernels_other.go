//go:build !amd64

package stencil

// runNative is never called: only amd64 has the instruction sets that lead here.
func runNative(Op, int, int, *call) {}
