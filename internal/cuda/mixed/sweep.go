package mixed

import (
	"os"
	"regexp"
	"slices"
	"strings"
)

// sweep lists pairs of digits: a trigger and a prefetch, in eighths of K. A 9 keeps the usual one.
var sweep = os.Getenv("TENSLET_MIXED_SWEEP")

var only = regexp.MustCompile(os.Getenv("TENSLET_MIXED_ONLY"))

func (c *candidate) sweep() (list []*candidate) {
	if !only.MatchString(c.String()) {
		return nil
	}
	for pair := range strings.SplitSeq(sweep, ",") {
		v := *c
		if v.prefetch = c.ahead(); pair[1] != '9' {
			v.prefetch = (c.kTiles*int(pair[1]-'0') + 4) / 8
		}
		if c.TMA && pair[1] == '9' {
			v.prefetch = 0
		}
		if pair[0] != '9' {
			v.trigger = c.kTiles * int(pair[0]-'0') / 8
		}
		if !slices.ContainsFunc(list, func(o *candidate) bool { return o.String() == v.String() }) {
			list = append(list, &v)
		}
	}
	return list
}
