// Package bridge lets the public device packages build the root package's
// types from a back end's, without that being part of the public API. The root
// package sets the functions when it is initialised.
package bridge

import (
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
)

var (
	// NewDevice returns a *tenslet.Device.
	NewDevice func(backend.Device) (any, error)
	// Backend returns what lies beneath a *tenslet.Device.
	Backend func(device any) backend.Device
	// NewStream returns a *tenslet.Stream on a *tenslet.Device.
	NewStream func(device any, stream backend.Stream) any
	// Adopt returns a tenslet.Tensor, laid out as a tenslet.Desc, over memory that the caller owns.
	Adopt func(device any, address uintptr, desc any) (any, error)
	// Address returns the address of a tenslet.Tensor's first element on a *tenslet.Device.
	Address func(tensor any) (device any, address unsafe.Pointer, err error)
)
