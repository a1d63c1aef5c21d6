package backend

import "errors"

// ErrArchitecture is wrapped by the error of a vendor's library that has no code for the device.
var ErrArchitecture = errors.New("no code for this device")
