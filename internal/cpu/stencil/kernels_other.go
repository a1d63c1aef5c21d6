//go:build !amd64 && !arm64

package stencil

// These are never called, since only isa.Portable is supported here.

func runNative(_, _, _, _ int, _ *kernelArgs) {}

func padNative(_, _, _ int, _ *padArgs) {}

func threeRowsNative(int, *kernelArgs) {}
