package main

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/tenslet/tenslet/internal/cabi/facts"
)

func writeVersionScript(w *text, library facts.Item) error {
	w.line("/* %s */\n%s { global: *; };", notice, library.Options["version"])
	return nil
}

// writeStub writes the C library that hands each call to the core.
func (g *generator) writeStub(w *text, library facts.Item) error {
	w.line("/* %s */", notice)
	if dll := library.Options["dll"]; dll != "" {
		w.line("/* On Windows: %s */", dll)
	}
	w.line("#define TENSLET_KEY %q", g.key())
	w.line("#define TENSLET_VARIANT %s", cmp.Or(library.Options["variant"], "0"))
	w.line("#define TENSLET_UNAVAILABLE %s", cmp.Or(library.Options["unavailable"], "1"))
	w.line("#define TENSLET_VENDOR %q", library.Options["version"])
	w.line(`#include "stub.h"`)
	if library.Options["marked"] != "" {
		w.line("\n/* Tells the ROCm back end that this is not AMD's library. */\nTENSLET_EXPORT const int tenslet_stub = 1;")
	}
	for i := range g.Functions {
		f := &g.Functions[i]
		if only := f.Options["only"]; only == "" || slices.Contains(strings.Split(only, ","), library.Options["variant"]) {
			if err := g.writeStubFunction(w, i, f); err != nil {
				return err
			}
		}
	}
	return nil
}

// member names the part of union tenslet_word that holds t.
func (t cType) member() string {
	switch t.class {
	case float:
		return "d"
	case pointer, handle, word:
		return "p"
	default:
		return "i"
	}
}

func (g *generator) writeStubFunction(w *text, number int, f *facts.Function) error {
	result, types, err := g.signature(f)
	if err != nil {
		return err
	}
	var params, names, words []string
	for i, t := range types {
		name := fmt.Sprintf("a%d", i)
		params, names = append(params, declare(t.plain, name)), append(names, name)
		words = append(words, fmt.Sprintf("{.%s = %s}", t.member(), name))
	}
	w.line("\nTENSLET_EXPORT %s(%s) {", declare(result.plain, f.Name), cmp.Or(strings.Join(params, ", "), "void"))
	w.line("    const union tenslet_word args[] = {%s};", cmp.Or(strings.Join(words, ", "), "{0}"))
	otherwise := "0"
	if f.Type == g.Status {
		otherwise = "TENSLET_UNAVAILABLE"
	}
	call := fmt.Sprintf("enter(%d, args, %s)", number, otherwise)
	switch {
	case result.class == void:
		w.line("    %s;", call)
	case result.class == pointer:
		w.line("    const void *text = %s.result.p;\n    return text ? text : last_error;", call)
	case f.Options["forward"] != "":
		w.line("    struct tenslet_call call = %s;", call)
		w.line("    static void *found;")
		w.line("    __typeof__(%[1]s) *next = call.forward ? next_definition(&found, %[1]q) : NULL;", f.Name)
		w.line("    return next ? next(%s) : call.result.i;", strings.Join(names, ", "))
	default:
		w.line("    return %s.result.i;", call)
	}
	w.line("}")
	return nil
}

func declare(cType, name string) string {
	if strings.HasSuffix(cType, " *") {
		return cType + name
	}
	return cType + " " + name
}
