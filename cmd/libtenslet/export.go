package main

// The library's cgo lives apart, so that the module builds with no C compiler.

import "C"

import (
	"unsafe"

	_ "github.com/tenslet/tenslet/cmd/libtenslet/environ" // for its init
	"github.com/tenslet/tenslet/internal/cabi"
	"github.com/tenslet/tenslet/internal/cabi/report"
	"github.com/tenslet/tenslet/internal/logging"
)

//export tensletGoArrive
func tensletGoArrive() { cabi.GrowStack() }

//export tensletGoOpen
func tensletGoOpen(key *C.char) C.int { return C.int(cabi.Open(C.GoString(key))) }

//export tensletGoCall
func tensletGoCall(call unsafe.Pointer) { cabi.Dispatch((*cabi.Call)(call)) }

//export tensletGoExit
func tensletGoExit() {
	if err := report.Write(); err != nil {
		logging.Errorf("writing the report: %v", err)
	}
}
