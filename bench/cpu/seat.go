package main

// #cgo CFLAGS: -fopenmp
// #cgo LDFLAGS: -fopenmp
// void seat(int nth);
// void seat_openmp(void);
import "C"

import (
	"runtime"
	"sync/atomic"
)

// On a machine that has other work, Linux can leave two of a library's threads
// on one core for a second. So each turn starts with the threads on a core each.

func seatOpenMP() { C.seat_openmp() }

func seatGo() {
	threads := int32(runtime.GOMAXPROCS(0))
	var arrived, seated atomic.Int32
	take := func(nth int32) {
		for arrived.Add(1); arrived.Load() < threads; { // until each goroutine has a thread
			C.seat(C.int(nth))
		}
		C.seat(C.int(nth))
		seated.Add(1)
	}
	for nth := range threads - 1 {
		go take(nth + 1)
	}
	for take(0); seated.Load() < threads; {
		C.seat(0)
	}
}
