package cabi

import (
	"fmt"
	"os"
)

// LogError writes a line to the standard error if TENSLET_LOG is set.
func LogError(text string) {
	if os.Getenv("TENSLET_LOG") != "" {
		fmt.Fprintln(os.Stderr, "tenslet:", text)
	}
}
