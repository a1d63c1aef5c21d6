package philox

import "testing"

// The answers are the known-answer vectors that Random123 publishes.
func TestKnownAnswers(t *testing.T) {
	for _, c := range []struct {
		stream Stream
		n      uint64
		want   [4]uint32
	}{
		{Stream{}, 0, [4]uint32{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}},
		{Stream{1<<64 - 1, 1<<64 - 1}, 1<<64 - 1, [4]uint32{0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd}},
		{Stream{0x299f31d0a4093822, 0x0370734413198a2e}, 0x85a308d3243f6a88, [4]uint32{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}},
	} {
		if got := c.stream.Block(c.n); got != c.want {
			t.Errorf("block %#x of %#x is %#x, want %#x", c.n, c.stream, got, c.want)
		}
	}
}

func TestThresholdAgreesWithUniform(t *testing.T) {
	for _, p := range []float64{-1, 0, 1e-9, 0.1, 0.5, 1 - 1e-9, 1, 2} {
		edge := Threshold(p) << 8
		for _, word := range []uint32{0, edge - 1, edge, 1<<32 - 1} {
			if (Uniform(word) >= p) != (word>>8 >= Threshold(p)) {
				t.Errorf("p = %g: word %#x falls on different sides", p, word)
			}
		}
	}
}
