//go:build !linux

package workers

// PreferHugePages does nothing on this system.
func PreferHugePages([]byte) {}
