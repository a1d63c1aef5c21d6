package front

import (
	"fmt"
	"os"
	"sync"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu"
)

var currentDevice = sync.OnceValues(func() (backend.Device, error) {
	if kind := os.Getenv("TENSLET_DEVICE"); kind != "" && kind != "cpu" {
		return nil, fmt.Errorf("%w: TENSLET_DEVICE is %q", ErrNoDevice, kind)
	}
	return cpu.New(0), nil
})

func adoptStream(device backend.Device, _ uintptr) (backend.Stream, error) { return device.NewStream() }
