package training

import "github.com/tenslet/tenslet/internal/philox"

// fillGroup divides the number of draws that a filler is asked for.
const fillGroup = 64

// filler sets draws, of which there is at least one group, to those of a stream from a block on.
type filler func(draws []float32, s philox.Stream, block uint64)

func fillPortable(draws []float32, s philox.Stream, block uint64) {
	for i := 0; i < len(draws); i += 4 {
		for j, word := range s.Block(block + uint64(i/4)) {
			draws[i+j] = float32(philox.Uniform(word))
		}
	}
}
