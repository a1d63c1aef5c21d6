//go:build !amd64

package ukernel

var assembled []*Kernels
