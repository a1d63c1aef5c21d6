// Package public opens a device by name as the Go API's type, for the programs in this module.
package public

import (
	"errors"

	"github.com/tenslet/tenslet"
	"github.com/tenslet/tenslet/internal/bridge"
	"github.com/tenslet/tenslet/internal/devices"
)

// Open is devices.Open.
func Open(name string) (*tenslet.Device, error) {
	device, err := devices.Open(name)
	if err != nil {
		return nil, err
	}
	wrapped, err := bridge.NewDevice(device)
	if err != nil {
		return nil, errors.Join(err, device.Close())
	}
	return wrapped.(*tenslet.Device), nil
}
