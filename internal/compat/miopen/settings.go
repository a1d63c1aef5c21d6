package miopen

import (
	"os"
	"strconv"
	"strings"
	"sync"

	"github.com/tenslet/tenslet/internal/logging"
)

// fromEnvironment returns the value that a variable names, by word or by number, read once.
func fromEnvironment[T ~int32](variable string, otherwise T, words map[string]T) func() T {
	return sync.OnceValue(func() T {
		text := strings.ToUpper(strings.TrimSpace(os.Getenv(variable)))
		for word, value := range words {
			if text == word || text == strconv.Itoa(int(value)) {
				return value
			}
		}
		if text != "" {
			logging.Errorf("ignoring %s=%.30q, which is not one of its values", variable, text)
		}
		return otherwise
	})
}

var (
	defaultFindMode = fromEnvironment("MIOPEN_FIND_MODE", convolutionFindModeDefault, map[string]convolutionFindMode{
		"NORMAL": convolutionFindModeNormal, "FAST": convolutionFindModeFast, "HYBRID": convolutionFindModeHybrid,
		"DYNAMIC_HYBRID": convolutionFindModeDynamicHybrid, "TRUST_VERIFY": convolutionFindModeTrustVerify,
		"TRUST_VERIFY_FULL": convolutionFindModeTrustVerifyFull,
	})
	enforcedPolicy = fromEnvironment("MIOPEN_FIND_ENFORCE", tuningPolicyNone, map[string]tuningPolicy{
		"NONE": tuningPolicyNone, "DB_UPDATE": tuningPolicyDbUpdate, "SEARCH": tuningPolicySearch,
		"SEARCH_DB_UPDATE": tuningPolicySearchDbUpdate, "DB_CLEAN": tuningPolicyDbClean,
	})
)

// oldNumbers reports whether the caller was compiled against ROCm 6.2's enumerations.
var oldNumbers = sync.OnceValue(func() bool {
	release := os.Getenv("TENSLET_MIOPEN_ABI")
	if release != "" && release != "6.2" && release != "7" {
		logging.Errorf("ignoring TENSLET_MIOPEN_ABI=%.30q; it is 6.2 or 7", release)
	}
	return release == "6.2"
})

// renumbered returns ROCm 7's number for a caller's.
func renumbered[T comparable](value T, was map[T]T) T {
	if now, moved := was[value]; moved && oldNumbers() {
		return now
	}
	return value
}
