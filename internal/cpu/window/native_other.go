//go:build !amd64

package window

func rowVectorBytes() int { return 0 }

func poolRows(_, _, _, _ int, _ *rowCall) {}
