//go:build !amd64 && !arm64

package ukernel

var assembled []*Kernels
