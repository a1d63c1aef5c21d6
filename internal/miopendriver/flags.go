package miopendriver

import (
	"cmp"
	"fmt"
	"io"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/pflag"

	"github.com/tenslet/tenslet/internal/ir"
)

// flag is one of MIOpenDriver's, all of which take a value.
type flag struct{ long, short, otherwise string }

// commonFlags change nothing here: every problem is checked and timed.
var commonFlags = []flag{{"iter", "i", ""}, {"verify", "V", ""}, {"time", "t", ""}, {"wall", "w", ""}, {"gpualloc", "G", ""}}

// values holds a command's flags, and the first thing wrong with them.
type values struct {
	set    *pflag.FlagSet
	logged bool
	err    error
}

func readFlags(flags []flag, words []string) *values {
	v := &values{set: pflag.NewFlagSet("", pflag.ContinueOnError)}
	v.set.SetOutput(io.Discard)
	for _, f := range flags {
		v.set.StringP(f.long, f.short, f.otherwise, "")
	}
	if v.fail(v.set.Parse(words)); v.set.NArg() > 0 {
		v.fail(fmt.Errorf("%.30q belongs to no flag", v.set.Arg(0)))
	}
	return v
}

func (v *values) fail(err error) { v.err = cmp.Or(v.err, err) }

func (v *values) text(name string) string {
	return strings.Trim(v.set.Lookup(name).Value.String(), `"'`)
}

func (v *values) wrong(name, want string) {
	spelling := "--" + name
	if short := v.set.Lookup(name).Shorthand; short != "" {
		spelling = "-" + short + " (" + spelling + ")"
	}
	v.fail(fmt.Errorf("%s is %.30q; it must be %s", spelling, v.text(name), want))
}

// integer returns a flag that is at least least, or least after a failure.
func (v *values) integer(name string, least int) int {
	value, err := strconv.ParseInt(v.text(name), 10, 32)
	if err != nil || int(value) < least {
		v.wrong(name, fmt.Sprintf("a whole number from %d to 2^31-1", least))
		return least
	}
	return int(value)
}

func (v *values) number(name string) float64 {
	value, err := strconv.ParseFloat(v.text(name), 64)
	if err != nil || math.IsNaN(value) || math.IsInf(value, 0) {
		v.wrong(name, "a number")
	}
	return value
}

// choice returns the position of a flag's value among words, or 0 after a failure.
func (v *values) choice(name string, words ...string) int {
	i := slices.IndexFunc(words, func(word string) bool { return strings.EqualFold(word, v.text(name)) })
	if i < 0 {
		v.wrong(name, "one of "+strings.TrimPrefix(strings.Join(words, ", "), ", "))
	}
	return max(i, 0)
}

func (v *values) boolean(name string) bool { return v.choice(name, "0", "1") == 1 }

// spatial reads the flags prefix+"d", "h" and "w", or with two axes the last two.
func (v *values) spatial(prefix string, axes, least int) (s ir.Spatial) {
	for i, letter := range "dhw"[3-axes:] {
		s[i] = v.integer(prefix+string(letter), least)
	}
	return s
}

func (v *values) laidOut(name string, d ir.Desc) ir.Tensor {
	layouts := map[int][]string{4: {"", "NCHW", "NHWC"}, 5: {"", "NCDHW", "NDHWC"}}[d.Rank]
	if v.choice(name, layouts...) == 2 {
		d = d.ChannelsLast()
	}
	return ir.Tensor{Desc: d}
}

// shaped returns a packed descriptor, which after a failure is small and valid.
func (v *values) shaped(element ir.DType, first, second int, rest []int) ir.Desc {
	d := ir.Packed(element, append([]int{first, second}, rest...)...)
	if err := d.Validate(); err != nil {
		v.fail(err)
		return ir.Packed(element, slices.Repeat([]int{1}, d.Rank)...)
	}
	return d
}
