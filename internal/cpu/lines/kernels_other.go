//go:build !amd64 && !arm64

package lines

var kernels map[key]func(*call)
