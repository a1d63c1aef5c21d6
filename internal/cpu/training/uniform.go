package training

import "github.com/tenslet/tenslet/internal/philox"

// fillGroup divides the number of draws in a call of fillUniform.
const fillGroup = 64

// fillUniform sets draws to those of a stream, from a block whose number is a multiple of fillGroup/4.
func fillUniform(draws []float32, s philox.Stream, block uint64) {
	for i := 0; i < len(draws); i += 4 {
		for j, word := range s.Block(block + uint64(i/4)) {
			draws[i+j] = float32(int32(word>>(32-philox.UniformBits))) / (1 << philox.UniformBits)
		}
	}
}
