//go:build !amd64

package stencil

// These are never called: only amd64 has the instruction sets that lead here.

func runNative(Op, int, int, *call) {}

func padNative(int, int, int, *padding) {}
