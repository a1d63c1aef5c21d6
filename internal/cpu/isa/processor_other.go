//go:build !amd64

package isa

func identify(*Description) {}
