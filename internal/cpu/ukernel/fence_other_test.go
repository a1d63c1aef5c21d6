//go:build !unix

package ukernel

import "testing"

func fenced[T Float](_ *testing.T, count int) []T { return make([]T, count) }
