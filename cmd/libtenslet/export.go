package main

// The library's only cgo. It lives apart so that the module builds with no C compiler.

import "C"

import (
	"unsafe"

	"github.com/tenslet/tenslet/internal/cabi"
	"github.com/tenslet/tenslet/internal/cabi/report"
	"github.com/tenslet/tenslet/internal/logging"
)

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
