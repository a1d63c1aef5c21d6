package window

import "github.com/tenslet/tenslet/internal/cpu/isa"

// rowVectorBytes is the width of the row kernels, or 0 if there are none.
func rowVectorBytes() int { return [...]int{isa.AVX2: 32, isa.AVX512: 64}[isa.Active()] }
