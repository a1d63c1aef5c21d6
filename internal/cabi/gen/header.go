package main

import (
	"cmp"
	"slices"
	"strings"

	"github.com/tenslet/tenslet/internal/cabi/facts"
)

const headerWidth = 110

// writeHeader writes the header that clients compile against, in C or C++.
func (g *generator) writeHeader(w *text) error {
	guard := "TENSLET_" + strings.ToUpper(strings.NewReplacer("/", "_", ".", "_").Replace(g.Header.Name))
	w.line("/* %s */", notice)
	writeComment(w, g.Header)
	w.line("#ifndef %[1]s\n#define %[1]s\n", guard)
	w.line("#include <stdbool.h>\n#include <stddef.h>\n#include <stdint.h>\n")
	w.line("#ifdef __cplusplus\nextern \"C\" {\n#endif\n")
	for _, define := range g.Defines {
		w.line("#define %s %d", define.Name, define.Value)
	}
	for _, h := range g.Handles {
		w.line("typedef struct %s* %s;", cmp.Or(h.Options["tag"], strings.TrimSuffix(h.Name, "_t")), h.Name)
	}
	for _, word := range g.Words {
		w.line("typedef %s;", strings.Replace(cmp.Or(word.Options["c"], "void* @"), "@", word.Name, 1))
	}
	for _, alias := range g.Typedefs {
		w.line("typedef %s %s;", alias.Type, alias.Name)
	}
	for _, enum := range g.Enums {
		w.line("\ntypedef enum {")
		for _, m := range enum.Members {
			w.line("    %s = %d,", m.Name, m.Value)
		}
		w.line("} %s;", enum.Name)
	}
	for _, record := range g.Structs {
		writeCStruct(w, record)
	}
	g.writePrototypes(w)
	w.line("\n#ifdef __cplusplus\n}\n#endif\n\n#endif")
	return nil
}

func writeComment(w *text, item facts.Item) {
	if doc := item.Options["doc"]; doc != "" {
		w.line("%s */", wrap(strings.Fields("/* "+doc), "\n * "))
	}
}

// wrap joins words with spaces, or with lineBreak where a line would grow too long.
func wrap(words []string, lineBreak string) string {
	joined := words[0]
	for _, word := range words[1:] {
		if len(joined)-strings.LastIndexByte(joined, '\n')+len(word) > headerWidth {
			joined += lineBreak + word
		} else {
			joined += " " + word
		}
	}
	return joined
}

// writeCStruct makes a union of the fields that share an offset.
func writeCStruct(w *text, record facts.Item) {
	w.line("\ntypedef struct %s {", record.Name)
	for fields := record.Members; len(fields) > 0; {
		count := slices.IndexFunc(fields, func(f facts.Item) bool { return f.Value != fields[0].Value })
		if count < 0 {
			count = len(fields)
		}
		var declarations []string
		for _, field := range fields[:count] {
			element, bounds := splitArray(field.Type)
			declarations = append(declarations, element+" "+field.Name+bounds+";")
		}
		if fields = fields[count:]; count == 1 {
			w.line("    %s", declarations[0])
		} else {
			w.line("    union {\n        %s\n    };", strings.Join(declarations, "\n        "))
		}
	}
	w.line("} %s;", record.Name)
}

func (g *generator) writePrototypes(w *text) {
	group := ""
	for _, f := range g.Functions {
		if f.Group.Name != group {
			group = f.Group.Name
			w.line("")
			writeComment(w, f.Group)
		}
		parts := strings.SplitAfter(f.Prototype()+";", ",")
		for i := range parts {
			parts[i] = strings.TrimSpace(parts[i])
		}
		w.line("%s", wrap(parts, "\n    "))
	}
}
