package devices

import (
	"strings"
	"testing"
)

func TestNameOverridesEnvironment(t *testing.T) {
	t.Setenv("TENSLET_DEVICE", "abacus")
	if _, err := Open(""); err == nil || !strings.Contains(err.Error(), `TENSLET_DEVICE: no device "abacus"`) {
		t.Errorf("got %v", err)
	}
	device, err := Open(" CPU:0")
	if err != nil || device.Info().Kind != "cpu" {
		t.Fatalf("got %v, %v", device, err)
	}
}

func TestAbsentDeviceIsAnError(t *testing.T) {
	for _, name := range []string{"cpu:1", "cpu:-1", "cpu:", "cpu:x", "cuda:4096", ":0"} {
		if choice, err := Choose(name); err == nil {
			t.Errorf("%q gave %v", name, choice)
		}
	}
}
