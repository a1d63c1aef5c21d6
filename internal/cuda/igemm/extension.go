package igemm

import (
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/ir"
	"github.com/tenslet/tenslet/internal/ptx"
)

// gemmExtension is what a gemm may have beyond a plain product. tmaKernel and multistageKernel take
// all of it, and gatherKernel the groups. M, N and K then each have one mode.
type gemmExtension struct {
	// promote has the tensor cores add only a k-tile or less, and their partial sums added to the accumulators by FMAs.
	promote bool
	scales  [2]scaleTensor // of a and b
	// ends, if not nil, divides the ragged dimension, M or K, among the batch: see groupTable.
	ends   *ir.Tensor
	ragged gemmDim
}

// extension is the compile-time part of a gemmExtension. The zero value is none.
type extension struct {
	Promote bool
	Scales  scaling
	Groups  grouping
}

type extensionParams struct {
	Scales [2]scaleParams
	Groups groupParams
}

// extension describes g's for a tile, of which each warp has warpN columns.
func (g *gemm) extension(tile tileShape, warpN int) extension {
	return extension{g.promote, g.scaling(tile, warpN), g.grouping()}
}

// extensible is a kernel that takes extensionParams if it has an extension.
type extensible[P any] interface {
	Name() string
	generate(b *ptx.Builder, p *P, more *extensionParams)
}

// extendedKernel gives a kernel its extensionParams, so that plain kernels do not pay for them.
type extendedKernel[P any] struct{ Kernel extensible[P] }

const extensionPadding = -int(unsafe.Sizeof(extensionParams{})) & 63

// extendedParams keeps P last, for trimParams, and its tensor maps at multiples of 64 bytes.
type extendedParams[P any] struct {
	Extension extensionParams
	_         [extensionPadding]byte
	Base      P
}

func (k extendedKernel[P]) Name() string { return k.Kernel.Name() }

func (k extendedKernel[P]) Generate(b *ptx.Builder, p *extendedParams[P]) {
	k.Kernel.generate(b, &p.Base, &p.Extension)
}

// extend returns the program with the parameters of g's extension, if it has one.
func extend[P any](program *gpu.Program[P], g *gemm, t tiling) gpu.Step {
	k, ok := program.Kernel.(extensible[P])
	if !ok || g.gemmExtension == (gemmExtension{}) {
		return program
	}
	params := extensionParams{[2]scaleParams{g.scales[0].params(), g.scales[1].params()}, g.groupParams(t)}
	extended := &gpu.Program[extendedParams[P]]{
		Kernel: extendedKernel[P]{k}, Grid: program.Grid, Params: extendedParams[P]{Extension: params, Base: program.Params},
		Bind: func(p *extendedParams[P], f *backend.Frame) error {
			for i := range g.scales {
				if scales := g.scales[i].tensor; scales != nil {
					p.Extension.Scales[i].First = gpu.PointerOf(f.Pointer(scales))
				}
			}
			if g.ends != nil {
				p.Extension.Groups.Ends = gpu.PointerOf(f.Pointer(g.ends))
			}
			return program.Bind(&p.Base, f)
		},
	}
	if program.Reverse != nil {
		extended.Reverse = func(p *extendedParams[P]) { program.Reverse(&p.Base) }
	}
	return extended
}
