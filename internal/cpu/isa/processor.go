package isa

import (
	"runtime"
	"sync"
)

// Description is what is known of the processor.
type Description struct {
	Model string
	// L2 is the bytes in one core's second-level cache, or a modest guess.
	L2 int
}

// Processor describes the host's processor.
var Processor = sync.OnceValue(func() Description {
	p := Description{Model: runtime.GOARCH + " CPU", L2: 512 << 10}
	identify(&p)
	return p
})
