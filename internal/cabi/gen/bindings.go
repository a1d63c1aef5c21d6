package main

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/tenslet/tenslet/internal/cabi/facts"
)

// writeBindings writes the table of functions that decode a call and run its Go implementation.
func (g *generator) writeBindings(w *text) error {
	var body text
	body.line("func init() {\ncabi.Register(&cabi.Library{Key: %q, Status: statusOf, Functions: abiFunctions})\n}\n", g.key())
	body.line("var abiFunctions = []cabi.Function{")
	for i := range g.Functions {
		f := &g.Functions[i]
		noStatus := ""
		if f.Type != g.Status {
			noStatus = " NoStatus: true,"
		}
		body.line("{Name: %q,%s Call: func(c *cabi.Call) error {", f.Name, noStatus)
		if err := g.writeBinding(&body, f); err != nil {
			return err
		}
		body.line("}},")
	}
	body.line("}")
	g.writeGoFile(w, body.String())
	return nil
}

func refusal(f *facts.Function) string {
	return cmp.Or(f.Options["refused"], "this function is not implemented")
}

func (g *generator) writeBinding(w *text, f *facts.Function) error {
	result, types, err := g.signature(f)
	if err != nil {
		return err
	}
	implementation := g.implementation(f)
	if implementation == nil {
		w.line("return cabi.Unsupportedf(\"%%s\", %q)", refusal(f))
		return nil
	}
	params := parameters(implementation)
	var args []string
	if len(params) > 0 && params[0].Type == "*cabi.Call" {
		args, params = []string{"c"}, params[1:]
	}
	if len(params) != len(types) {
		return fmt.Errorf("%s has %d parameters, but %s has %d", implementation.Name, len(params), f.Name, len(types))
	}
	var checks text
	for i, param := range params {
		arg, err := decode(&checks, i, f.Members[i], types[i], param)
		if err != nil {
			return fmt.Errorf("%s: %w", implementation.Name, err)
		}
		args = append(args, arg)
	}
	if len(params) > 0 {
		w.line("a := c.Args()")
	}
	if checks.Len() > 0 {
		w.line("%sif a.Err != nil {\nreturn a.Err\n}", checks.String())
	}
	call := fmt.Sprintf("%s(%s)", implementation.Name, strings.Join(args, ", "))
	switch {
	case f.Type == g.Status:
		w.line("return %s", call)
	case result.class == void:
		w.line("%s\nreturn nil", call)
	case result.class == pointer:
		w.line("c.ReturnString(%s)\nreturn nil", call)
	default:
		w.line("c.Return(uint64(%s))\nreturn nil", call)
	}
	return nil
}

// decode returns the expression for argument i as the Go parameter wants it,
// after writing any statements that can fail.
func decode(checks *text, i int, cParam facts.Item, t cType, param facts.Item) (string, error) {
	checked := fmt.Sprintf("a%d", i)
	optional := strings.HasSuffix(param.Name, "OrNil") || param.Name == "_"
	pointee, isPointer := strings.CutPrefix(param.Type, "*")
	isAddress := param.Type == "unsafe.Pointer"
	switch {
	case t.class == handle && isPointer:
		lookup := map[bool]string{false: "Object", true: "ObjectOrNil"}[optional]
		checks.line("%s := cabi.%s[%s](&a, %d, %q)", checked, lookup, pointee, i, cParam.Name)
		return checked, nil
	case t.class == pointer && isPointer && optional:
		return fmt.Sprintf("(%s)(a.Address(%d))", param.Type, i), nil
	case t.class == pointer && isPointer:
		checks.line("%s := (%s)(a.Required(%d, %q))", checked, param.Type, i, cParam.Name)
		return checked, nil
	case t.class == pointer && isAddress:
		return fmt.Sprintf("a.Address(%d)", i), nil
	case isPointer || isAddress || t.class == pointer && param.Type != "uintptr" ||
		(t.class == float) != strings.HasPrefix(param.Type, "float"):
		return "", fmt.Errorf("%s %s cannot take %s %s", param.Name, param.Type, cParam.Type, cParam.Name)
	case t.class == enumeration && param.Type == t.goType:
		checks.line("%[1]s := %[2]s(a.Word(%[3]d))\na.Check(%[1]s.valid(), %[3]d, %[4]q, %[5]q)", checked, param.Type, i, cParam.Name, cParam.Type)
		return checked, nil
	case t.class == float:
		return fmt.Sprintf("%s(a.Float(%d))", param.Type, i), nil
	case param.Type == "bool":
		return fmt.Sprintf("a.Word(%d) != 0", i), nil
	case t.goType == "uint64" && param.Type == "int":
		return fmt.Sprintf("a.Size(%d)", i), nil
	}
	return fmt.Sprintf("%s(a.Word(%d))", param.Type, i), nil
}
