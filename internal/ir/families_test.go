package ir_test

import (
	"errors"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/optest"
)

func TestFamiliesRefuseWithTheNumbers(t *testing.T) {
	for line, want := range map[string]string{
		"softmax x=f32[2,3] axes=2":                                                "axes [2] must name",
		"softmax x=i32[2,3] axes=1":                                                "x is i32",
		"norm x=f32[0,3] axes=0":                                                   "no elements to take statistics of",
		"norm x=f32[2,3] scale=f32[3] axes=1":                                      "scale has shape [3]",
		"norm x=f32[2,3] scale=f32[1,3] bias=f32[2,1] axes=1":                      "bias has shape [2 1], not [1 3]",
		"norm x=f32[2,3] mean=f32[2,1] axes=1 rms":                                 "has no mean",
		"norm x=f32[2,3] nextmean=f32[1,3] axes=0":                                 "runningmean and nextmean",
		"norm-backward x=f32[2,3] mean=f32[2,1] axes=1":                            "mean and invstd",
		"pool x=f32[1,1,20,20] indices=u8[1,1,10,10] size=2 stride=2 imageindices": "hold 399",
		"pool x=f32[1,1,8] size=2 dilation=2":                                      "dilation is 2",
		"pool x=f32[1,1,8] size=2 padafter=2":                                      "misses all 8 elements",
		"pool-backward dx=f32[1,1,8] size=2":                                       "exactly one of x and indices",
		"lrn x=f32[1,2,3] size=0":                                                  "size 0",
		"rnn x=f32[3,2,4] hidden=2 lengths=3":                                      "1 lengths for a batch of 2",
		"rnn x=f32[3,2,4] hidden=2 lengths=3,-1":                                   "length -1 of sample 1",
		"rnn x=f32[5,4] hidden=2 lengths=2,3":                                      "sample 1 has 3 after 2",
		"rnn x=f32[6,4] hidden=2 lengths=3,2":                                      "add up to 5, but x has 6 rows",
		"rnn x=f32[3,2,4] hidden=2 skipinput":                                      "needs 2 input features, not 4",
		"rnn x=f32[3,2,4] hidden=2 cell=gru projection=1":                          "only an lstm",
		"rnn x=f32[3,2,4] c0=f32[1,2,2] hidden=2":                                  "no cell state",
		"rnn x=f32[3,2,4] gates=f32[1,1,3,2,2] hidden=2":                           "gates has no use here",
		"rnn x=f32[3,2,4] w=f16[2,4] r=f32[2,2] hidden=2":                          "w[0] is f16, not f32",
		"ctc x=f32[3,2,4] labels=i32[2,2] blank=4":                                 "blank 4 is not one of 4",
		"ctc x=f32[3,2,4] labels=i64[2,2]":                                         "labels is i64[2,2]",
		"dropout x=f32[3] p=-0.5":                                                  "p is -0.5",
		"dropout x=f32[3] deviceseed=i32[1]":                                       "deviceseed is i32, not i64",
		"adam param=f32[3]":                                                        "step is 0",
		"adam param=f32[3] step=1 grad=f32[4]":                                     "grad has shape [4], not [3]",
		"adam param=f32[3] step=1 m=f32[3] nextm=f32[3] nextv=@nextm":              "overlaps",
		"grid-sample x=f32[2,1,3,3] grid=f32[1,3,3,2]":                             "it must be [1, C, H, W]",
	} {
		if _, err := ir.Parse(line); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got error %v, want one with %q", line, err, want)
		}
	}
}

// Dropping an argument, or giving it another's value, is refused or leaves a line that reads back.
func TestDamagedLinesNeverPanic(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	odd := []string{"-", "0", "-1", "9223372036854775807", "f32[]", "f32[0,0,0]", "u8[2,2,2,2,2,2,2,2]", "f64[70368744177664]"}
	for _, family := range optest.Families() {
		for i := 0; i < 1500 && family.Random != nil; i++ {
			words := strings.Fields(family.Random(rng))
			at := 1 + rng.IntN(len(words)-1)
			name, _, _ := strings.Cut(words[at], "=")
			_, other, _ := strings.Cut(words[rng.IntN(len(words))], "=")
			words[at] = optest.OneOf(rng, "", name+"="+other, name+"="+optest.OneOf(rng, odd...))
			if op, err := ir.Parse(strings.Join(words, " ")); err == nil {
				if _, err := ir.Parse(ir.Format(op)); err != nil {
					t.Errorf("%s does not read back: %v", ir.Format(op), err)
				}
			}
		}
	}
}

func TestReserve(t *testing.T) {
	parsed, err := ir.Parse("rnn x=f16[600,583,60] cell=lstm hidden=128 layers=4 bidirectional dropout=0.5")
	if err != nil {
		t.Fatal(err)
	}
	op, _ := parsed.(*ir.RNN)
	// Gates and their gradients, states and cells with two more slots, and three masks.
	const rows, slots = 600 * 583, 602 * 583
	const want = 8*rows*512*(4+2) + 4*slots*256*(2+4) + 3*rows*256
	bytes, err := op.ReserveBytes(ir.F16, 600, 583)
	if bytes != want || err != nil {
		t.Fatalf("the reserve has %d bytes (%v), want %d", bytes, err, want)
	}
	memory := func(bytes int) ir.Tensor { return ir.Tensor{Desc: ir.Packed(ir.U8, bytes), Buffer: 100} }
	if err := op.UseReserve(memory(bytes - 1)); !errors.Is(err, ir.ErrShortReserve) {
		t.Errorf("a reserve one byte short gave %v", err)
	}
	if err := errors.Join(op.UseReserve(memory(bytes)), ir.Validate(op)); err != nil {
		t.Error(err)
	}
}
