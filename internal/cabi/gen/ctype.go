package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/tenslet/tenslet/internal/cabi/facts"
)

type class int

const (
	integer class = iota
	float
	boolean
	enumeration
	pointer
	handle
	word
	structure
	void
)

// cType is what the generator needs to know of a C type.
type cType struct {
	class  class
	plain  string // a C type that is passed alike and needs no header
	goType string
	size   int64
}

var basicTypes = map[string]cType{
	"void": {void, "void", "", 0}, "bool": {boolean, "bool", "bool", 1},
	"float": {float, "float", "float32", 4}, "double": {float, "double", "float64", 8},
	"char": {integer, "char", "byte", 1}, "int8_t": {integer, "int8_t", "int8", 1}, "uint8_t": {integer, "uint8_t", "uint8", 1},
	"int16_t": {integer, "int16_t", "int16", 2}, "uint16_t": {integer, "uint16_t", "uint16", 2},
	"int": {integer, "int", "int32", 4}, "int32_t": {integer, "int", "int32", 4},
	"unsigned": {integer, "unsigned", "uint32", 4}, "unsigned int": {integer, "unsigned", "uint32", 4},
	"uint32_t": {integer, "unsigned", "uint32", 4},
	"int64_t":  {integer, "int64_t", "int64", 8}, "long long": {integer, "int64_t", "int64", 8},
	"uint64_t": {integer, "uint64_t", "uint64", 8}, "unsigned long long": {integer, "uint64_t", "uint64", 8},
	"size_t": {integer, "size_t", "uint64", 8},
}

func find(items []facts.Item, name string) *facts.Item {
	if i := slices.IndexFunc(items, func(item facts.Item) bool { return item.Name == name }); i >= 0 {
		return &items[i]
	}
	return nil
}

func (g *generator) typeOf(name string) (cType, error) {
	name = strings.TrimSpace(strings.TrimSuffix(strings.TrimPrefix(name, "const "), " const"))
	if t, ok := basicTypes[name]; ok {
		return t, nil
	}
	switch alias, enum, record := find(g.Typedefs, name), find(g.Enums, name), find(g.Structs, name); {
	case strings.Contains(name, "*"):
		return cType{pointer, "const void *", "uintptr", 8}, nil
	case find(g.Handles, name) != nil:
		return cType{handle, "const void *", "cabi.Handle", 8}, nil
	case find(g.Words, name) != nil:
		return cType{word, "const void *", "uintptr", 8}, nil
	case alias != nil:
		return g.typeOf(alias.Type)
	case enum != nil:
		return cType{enumeration, "int", g.goName(*enum), 4}, nil
	case record != nil:
		return cType{structure, "", g.goName(*record), record.Value}, nil
	}
	return cType{}, fmt.Errorf("type %q is not declared", name)
}

// signature returns the types of f's result and parameters.
func (g *generator) signature(f *facts.Function) (result cType, params []cType, err error) {
	for _, item := range append([]facts.Item{f.Item}, f.Members...) {
		t, err := g.typeOf(item.Type)
		if err == nil && t.class == structure {
			err = fmt.Errorf("%s is passed by value", item.Type)
		}
		if err != nil {
			return t, nil, fmt.Errorf("%s: %w", f.Name, err)
		}
		params = append(params, t)
	}
	return params[0], params[1:], nil
}

// splitArray parts "int[3]" into "int" and "[3]".
func splitArray(typeName string) (element, bounds string) {
	if i := strings.IndexByte(typeName, '['); i >= 0 {
		return typeName[:i], typeName[i:]
	}
	return typeName, ""
}
