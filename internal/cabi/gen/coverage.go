package main

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/tenslet/tenslet/internal/cabi/facts"
)

// writeCoverage writes the page that shows each function as tested, implemented or refused.
func (g *generator) writeCoverage(w *text) error {
	named, err := namesInClients("testdata")
	if err != nil {
		return err
	}
	var rows text
	counts := map[string]int{}
	var sonames []string
	for _, library := range g.Libraries {
		sonames = append(sonames, library.Name)
	}
	for i := range g.Functions {
		f := &g.Functions[i]
		state, note := g.stateOf(f, named)
		counts[state]++
		rows.line("| %s | `%s` | %s%s |", f.Group.Name, f.Name, state, note)
	}
	w.line("<!-- %s -->\n# Functions of %s\n", notice, strings.Join(sonames, " and "))
	w.line("%d functions are exported: %d tested (called by a C test program), %d only implemented, and %d refused with a status.\n",
		len(g.Functions), counts["tested"], counts["implemented"], counts["refused"])
	w.line("| Group | Function | State |\n|---|---|---|\n%s", strings.TrimSuffix(rows.String(), "\n"))
	return nil
}

func (g *generator) stateOf(f *facts.Function, named map[string]bool) (state, note string) {
	if only := f.Options["only"]; only != "" {
		note = " (version " + only + " only)"
	}
	switch {
	case g.implementation(f) == nil:
		return "refused", note + ": " + refusal(f)
	case named[f.Name]:
		return "tested", note
	}
	return "implemented", note
}

var identifier = regexp.MustCompile(`\w+`)

// namesInClients returns every identifier in the C and C++ files under a directory.
func namesInClients(directory string) (map[string]bool, error) {
	named := map[string]bool{}
	err := filepath.WalkDir(directory, func(path string, _ fs.DirEntry, err error) error {
		if err != nil || !slices.Contains([]string{".c", ".cpp", ".h"}, filepath.Ext(path)) {
			return err
		}
		content, err := os.ReadFile(path)
		for _, name := range identifier.FindAllString(string(content), -1) {
			named[name] = true
		}
		return err
	})
	if errors.Is(err, fs.ErrNotExist) {
		err = nil
	}
	return named, err
}
