package ir

import "slices"

// Catalog returns a blank operation of every kind.
func Catalog() []Op {
	return slices.Concat([]Op{&Conv{}, &Matmul{}, &Map{}, &Reduce{}}, normOps(), windowOps(), sequenceOps(), attentionOps(), trainingOps())
}
