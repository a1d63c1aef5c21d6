// Package front is what the vendors' interfaces share at run time: the device
// and stream behind a handle, plan caches, and blending by alpha and beta.
package front

import (
	"errors"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cabi"
	"github.com/tenslet/tenslet/internal/plan"
)

// Fault is a kind of error that every vendor has a status for.
type Fault int

// The faults.
const (
	BadParam Fault = iota
	Unsupported
	OutOfMemory
	NoDevice  // the chosen device cannot be opened
	Execution // the device failed to compile, launch or copy
	Internal
)

// The errors that mark faults of the device.
var (
	ErrNoDevice  = errors.New("no device")
	ErrExecution = errors.New("execution failed")
)

// Classify tells an error's fault. Errors of validation carry no mark, so the rest are BadParam.
func Classify(err error) Fault {
	switch {
	case errors.Is(err, cabi.ErrInternal):
		return Internal
	case errors.Is(err, backend.ErrOutOfMemory):
		return OutOfMemory
	case errors.Is(err, cabi.ErrBadParam), errors.Is(err, plan.ErrBadArgument):
		return BadParam
	case errors.Is(err, cabi.ErrUnsupported), errors.Is(err, plan.ErrUnsupported),
		errors.Is(err, errors.ErrUnsupported), errors.Is(err, backend.ErrArchitecture):
		return Unsupported
	case errors.Is(err, ErrNoDevice):
		return NoDevice
	case errors.Is(err, ErrExecution):
		return Execution
	}
	return BadParam
}

// executionError marks an error as the device's without changing its text.
type executionError struct{ error }

func (e executionError) Unwrap() []error { return []error{e.error, ErrExecution} }

func markExecution(err error) error {
	if err == nil {
		return nil
	}
	return executionError{err}
}
