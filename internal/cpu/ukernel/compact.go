package ukernel

import "unsafe"

// compactVectors is the vectors of products that the kernel takes at once. The generator has the same number.
const compactVectors = 8

// Compact is C = A·B for many products, one in each lane. Each element of a matrix is a row of lanes, and strides are in bytes. C is row-major.
type Compact struct {
	A, B, C                               unsafe.Pointer
	M, N, K                               int
	ARow, AColumn, BRow, BColumn, CColumn int
}

// CompactWidth is the unit in which Compact computes products.
func (k *Kernels) CompactWidth() int { return compactVectors * k.Lanes }

// Compact computes so many products, rounded up. M, N and K are at least 1.
func (k *Kernels) Compact(c Compact, products int) {
	for done, bytes := 0, k.CompactWidth()*k.Size; done < products; done += k.CompactWidth() {
		if done > 0 {
			c.A, c.B, c.C = unsafe.Add(c.A, bytes), unsafe.Add(c.B, bytes), unsafe.Add(c.C, bytes)
		}
		k.compact(onStack(&c))
	}
}

func portableCompact[T Float](c *Compact) {
	type lanes = [compactVectors * portableLanes]T
	for i := range c.M {
		for j := range c.N {
			var sums lanes
			for k := range c.K {
				a, b := element[lanes](c.A, i*c.ARow+k*c.AColumn), element[lanes](c.B, k*c.BRow+j*c.BColumn)
				for lane := range sums {
					sums[lane] += a[lane] * b[lane]
				}
			}
			*element[lanes](c.C, (i*c.N+j)*c.CColumn) = sums
		}
	}
}
