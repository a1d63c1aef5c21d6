//go:build !amd64

package scaled

// Only x86 multiplies words, so this is never called.
func moveSigns(_, _, _ int, _ *row) {}
