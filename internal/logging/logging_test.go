package logging

import "testing"

func TestParse(t *testing.T) {
	for text, want := range map[string]Level{"": Off, "0": Off, "off": Off, "1": Error, "ERROR": Error, "yes": Info, "3": Debug, "debug": Debug} {
		if got := parse(text); got != want {
			t.Errorf("TENSLET_LOG=%s gives level %d, want %d", text, got, want)
		}
	}
}
