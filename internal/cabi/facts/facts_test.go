package facts

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func load(t *testing.T, text string) (*Table, error) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "abi.txt")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return Load(path)
}

func TestLoad(t *testing.T) {
	table, err := load(t, `abi 1
struct pair 16 # a comment
  second 8 unsigned long long go=other
group two words doc="Says # and = too."
func const char* name(const void* const* all, unsigned int n) only=8,9 forward
`)
	if err != nil {
		t.Fatal(err)
	}
	field, f := table.Structs[0].Members[0], table.Functions[0]
	if field.Value != 8 || field.Type != "unsigned long long" || field.Options["go"] != "other" {
		t.Errorf("the field is %+v", field)
	}
	if f.Prototype() != "const char* name(const void* const* all, unsigned int n)" || f.Options["only"] != "8,9" || f.Options["forward"] == "" ||
		f.Group.Name != "two words" || f.Group.Options["doc"] != "Says # and = too." {
		t.Errorf("the function is %+v", f)
	}
}

func TestMistakesNameTheirLine(t *testing.T) {
	for _, text := range []string{"\nabi 2", "abi 1\n  orphan 1", "abi 1\nunion u", "abi 1\nstruct s", "abi 1\nfunc f()", "abi 1\nfunc int f(int)"} {
		if _, err := load(t, text); err == nil || !strings.Contains(err.Error(), "abi.txt:2: ") {
			t.Errorf("%q gave %v", text, err)
		}
	}
}
