package main

import (
	"path/filepath"
	"strings"
	"testing"
)

func TestTheRecordOnlyGrows(t *testing.T) {
	record := filepath.Join(t.TempDir(), "surface.txt")
	for _, lines := range [][]string{{"go F func() ()"}, {"go G int", "go F func() ()"}} {
		if err := update(record, lines); err != nil {
			t.Fatal(err)
		}
	}
	if err := update(record, []string{"go G int", "go F func(int) ()"}); err == nil || !strings.Contains(err.Error(), "go F func() ()") {
		t.Errorf("after a change of signature: %v", err)
	}
}
