package igemm

import (
	"os"
	"slices"
	"strings"
)

// experiments are scratch switches for timing variants in one run.
var experiments = strings.Split(os.Getenv("FP8X"), ",")

func experiment(name string) bool { return slices.Contains(experiments, name) }

func otherTile(kind string, t tileShape) bool {
	return slices.ContainsFunc(experiments, func(e string) bool {
		return strings.HasPrefix(e, kind+"=") && !strings.HasPrefix(kind+"="+t.String(), e)
	})
}
