//go:build linux

package environ

// extern char **environ;
// static char *variable(int i) { return environ ? environ[i] : 0; }
import "C"

import "syscall"

func init() {
	current := map[string]string{}
	for i := C.int(0); C.variable(i) != nil; i++ {
		name, value := split(C.GoString(C.variable(i)))
		if _, seen := current[name]; !seen {
			current[name] = value
		}
	}
	// Both calls fail only for names that nothing could read.
	for _, entry := range syscall.Environ() {
		name, _ := split(entry)
		if _, kept := current[name]; !kept {
			_ = syscall.Unsetenv(name)
		}
	}
	for name, value := range current {
		if old, _ := syscall.Getenv(name); old != value {
			_ = syscall.Setenv(name, value)
		}
	}
}

func split(entry string) (name, value string) {
	for i := range len(entry) {
		if entry[i] == '=' {
			return entry[:i], entry[i+1:]
		}
	}
	return entry, ""
}
