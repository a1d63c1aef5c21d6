// Package logging writes the log that TENSLET_LOG asks for, to standard error.
// Its value is off (the default), error, info or debug, or 0 to 3.
package logging

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"syscall"
)

// Level says how much is logged; each includes those before it.
type Level int

// The levels.
const (
	Off   Level = iota
	Error       // calls that fail, with their reasons
	Info        // devices, compilations, searches and trouble with caches
	Debug       // each new plan, explained
)

var names = [...]string{"off", "error", "info", "debug"}

var current = sync.OnceValue(func() Level { return parse(os.Getenv("TENSLET_LOG")) })

// parse takes any other word for Info, since whoever set it wants a log.
func parse(text string) Level {
	if text == "" {
		return Off
	}
	for level, name := range names {
		if strings.EqualFold(text, name) || text == fmt.Sprint(level) {
			return Level(level)
		}
	}
	return Info
}

// Enabled reports whether messages of a level are written.
func Enabled(level Level) bool { return level <= current() }

// Errorf logs at level Error.
func Errorf(format string, args ...any) { write(Error, format, args) }

// Infof logs at level Info.
func Infof(format string, args ...any) { write(Info, format, args) }

// Debugf logs at level Debug.
func Debugf(format string, args ...any) { write(Debug, format, args) }

// write makes one call, so that the lines of several threads and processes do not mix.
func write(level Level, format string, args []any) {
	if Enabled(level) {
		Line("tenslet " + names[level] + ": " + strings.TrimSuffix(fmt.Sprintf(format, args...), "\n"))
	}
}

// Line writes a line to standard error. It avoids os.Stderr, which on a broken
// pipe ends even a C host that ignores SIGPIPE.
func Line(text string) {
	for rest := []byte(text + "\n"); len(rest) > 0; {
		n, err := syscall.Write(syscall.Stderr, rest)
		if err != nil && !errors.Is(err, syscall.EINTR) {
			return
		}
		rest = rest[max(n, 0):]
	}
}
