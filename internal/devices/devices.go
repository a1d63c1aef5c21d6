// Package devices opens a device by name, for the CLI and the C libraries.
package devices

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu"
	"github.com/tenslet/tenslet/internal/cuda"
	"github.com/tenslet/tenslet/internal/logging"
	"github.com/tenslet/tenslet/internal/rocm"
)

// Kind is a back end.
type Kind struct {
	Name string
	// Count is the number of devices, which is 0 only with an error that says why.
	Count func() (int, error)
	// Open returns a new device, which the caller closes.
	Open func(ordinal int) (backend.Device, error)
}

// Kinds lists the back ends, best first. The last is always present.
func Kinds() []Kind {
	return []Kind{
		{"cuda", cuda.Count, func(ordinal int) (backend.Device, error) { return cuda.Open(ordinal, 0) }},
		{"rocm", rocm.Count, func(ordinal int) (backend.Device, error) { return rocm.OpenForCUDA(ordinal) }},
		{"cpu", func() (int, error) { return 1, nil }, func(int) (backend.Device, error) { return cpu.New(0), nil }},
	}
}

// Choice is one device, not yet opened.
type Choice struct {
	Kind
	Ordinal int
}

func (c Choice) String() string { return c.Name + ":" + strconv.Itoa(c.Ordinal) }

// Choose reads a name such as "cpu", "cuda" or "cuda:1". An empty one means
// TENSLET_DEVICE, and if that is empty too the best device present. A device
// that was named and is absent is an error, never a quiet fall back.
func Choose(name string) (Choice, error) {
	if name != "" {
		return named(name)
	}
	if name := os.Getenv("TENSLET_DEVICE"); name != "" {
		choice, err := named(name)
		if err != nil {
			err = fmt.Errorf("TENSLET_DEVICE: %w", err)
		}
		return choice, err
	}
	kinds := Kinds()
	if rocm.UnderZLUDA() {
		kinds[0], kinds[1] = kinds[1], kinds[0] // AMD's own libraries beat translated kernels
	}
	for _, kind := range kinds {
		_, err := kind.Count()
		if err == nil {
			return Choice{Kind: kind}, nil
		}
		logging.Infof("not using %s: %v", kind.Name, err)
	}
	return Choice{}, errors.New("there is no device")
}

func named(name string) (Choice, error) {
	kindName, number, numbered := strings.Cut(strings.ToLower(strings.TrimSpace(name)), ":")
	var known []string
	for _, kind := range Kinds() {
		if known = append(known, kind.Name); kind.Name != kindName {
			continue
		}
		count, err := kind.Count()
		if err != nil {
			return Choice{}, fmt.Errorf("device %.30q: %w", name, err)
		}
		ordinal, err := strconv.Atoi(number)
		if numbered && (err != nil || ordinal < 0 || ordinal >= count) {
			return Choice{}, fmt.Errorf("device %.30q: the number must be from 0 to %d", name, count-1)
		}
		return Choice{kind, ordinal}, nil
	}
	return Choice{}, fmt.Errorf("no device %.30q; the kinds are %s", name, strings.Join(known, ", "))
}

// Open opens the device that Choose gives. The caller closes it.
func Open(name string) (backend.Device, error) {
	choice, err := Choose(name)
	if err != nil {
		return nil, err
	}
	device, err := choice.Open(choice.Ordinal)
	if err != nil {
		return nil, fmt.Errorf("device %v: %w", choice, err)
	}
	logging.Infof("using %v, %s", choice, device.Info().Name)
	return device, nil
}
