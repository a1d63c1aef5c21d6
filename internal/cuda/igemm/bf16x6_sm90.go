package igemm

import (
	"github.com/tenslet/tenslet/internal/cuda/kernel"
	"github.com/tenslet/tenslet/internal/ptx"
)

// bf16x6Kernel multiplies f32 on the tensor cores with the accuracy of FMAs: see kernel.BF16x6Products.
// It is persistent and warp-specialised. Two producer warpgroups take turns to gather a k-tile of both operands
// from any layout, and to store its three bf16 parts in a stage. Two consumer warpgroups take half of the tile each.
type bf16x6Kernel struct {
	Indexing indexing
	Tile     tileShape
	A, B     operandLoad
	Epilogue epilogue
}

const (
	bf16x6ConsumerWarps, bf16x6ProducerWarps = 8, 8
	// bf16x6Stages leave L1 room for the loads of more than one k-tile.
	bf16x6Stages = 3
	// partRowBytes is the length of a k-tile in one part.
	partRowBytes = 2 * kernel.BF16x6MaxK
)

func (bf16x6Kernel) Name() string { return "wgmma_bf16x6" }

// stageBytes holds A's parts and then B's.
func (k bf16x6Kernel) stageBytes() int {
	return kernel.BF16Parts * (k.Tile.M + k.Tile.N) * partRowBytes
}

// groupN is the N of one consumer warpgroup.
func (k bf16x6Kernel) groupN() int { return k.Tile.M * k.Tile.N / (2 * wgmmaM) }

// bf16x6Block emits one thread block of a bf16x6Kernel.
type bf16x6Block struct {
	bf16x6Kernel
	b *ptx.Builder
	p *gatherParams
	x *indexer
	// A stage is full when one producer warpgroup has stored its parts, and empty when every consumer warp has read them.
	pipeline       ptx.Pipeline
	partsA, partsB partsTile
}

func (k bf16x6Kernel) Generate(b *ptx.Builder, p *gatherParams) {
	b.Threads, b.MinBlocks = 4*ptx.WarpgroupSize, 1
	h := bf16x6Block{bf16x6Kernel: k, b: b, p: p, x: k.Indexing.indexer(b, &p.Index)}
	stages := b.AllocShared(bf16x6Stages*k.stageBytes(), ptx.SharedAlignment)
	h.partsA, h.partsB = partsTile{k.A, k.Tile.M, wgmmaM, stages}, partsTile{k.B, k.Tile.N, k.groupN(), stages.Add(kernel.BF16Parts * k.Tile.M * partRowBytes)}
	h.pipeline = b.NewPipeline(ptx.PipelineParams{Stages: bf16x6Stages, Producers: bf16x6ProducerWarps / 2, Consumers: bf16x6ConsumerWarps})
	b.Sync() // the barriers are initialised
	warp, reallocates := b.Warp(), k.groupN() > 64
	b.IfElse(warp.Ge(bf16x6ConsumerWarps), func() {
		if reallocates {
			b.DeallocRegisters(96)
		}
		h.produce(warp)
	}, func() {
		if reallocates {
			b.AllocRegisters(160)
		}
		h.consume(warp)
	})
	h.x.trimParams(max(k.B.Access.end(), k.Epilogue.Access.end()))
}

// produce is a producer warpgroup, which fills every other stage. So one waits for its loads while the other splits.
// A prefetch into registers would not do: ptxas moves those loads below the fence in Commit.
func (h bf16x6Block) produce(warp ptx.Value) {
	b, producer := h.b, h.pipeline.Producer()
	loaderA, loaderB := newPartsLoader(h.partsA, h.x, b.Param(&h.p.A), dimM), newPartsLoader(h.partsB, h.x, b.Param(&h.p.B), dimN)
	turn := b.Var(ptx.S32, warp.Shr(2).And(1))
	// Both operands of the largest tile, gathered element by element, do not fit in registers together.
	separately := h.groupN() > 64 && h.A.Vector == 1 && h.B.Vector == 1
	h.p.Scheduler.persistentLoop(h.x, h.Tile, 1, func(work workTile) {
		loadA, loadB := loaderA.begin(work.m), loaderB.begin(work.n)
		b.For(work.firstKTile, work.endKTile, 1, func(kTile ptx.Value) {
			b.If(turn.Eq(0), func() {
				k, stage := kTile.Mul(h.Tile.K), producer.Index.Mul(h.stageBytes())
				var valuesB []ptx.Value
				valuesA := loadA(k)
				if !separately {
					valuesB = loadB(k)
				}
				producer.Acquire() // no wgmma still reads this stage
				if loaderA.store(stage, valuesA); separately {
					valuesB = loadB(k)
				}
				loaderB.store(stage, valuesB)
				producer.Commit()
			})
			turn.Set(turn.Xor(1))
			producer.Advance()
		})
	})
}

// consume is a consumer warpgroup's mainloop and epilogue. While it adds a k-tile's sums to its totals, the other one's wgmmas run.
func (h bf16x6Block) consume(warp ptx.Value) {
	b, w := h.b, epilogueWriter{h.Epilogue, h.x, &h.p.Epilogue}
	row, column := warp.Shr(2).Mul(wgmmaM), b.Int(0)
	if h.Tile.M == wgmmaM {
		row, column = column, warp.Shr(2).Mul(h.groupN())
	}
	tileA, tileB := h.partsA.descriptor(row), h.partsB.descriptor(column)
	consumer, staging := h.pipeline.Consumer(), b.Int(0)
	if !w.SplitK {
		staging = b.AllocShared(bf16x6ConsumerWarps*stagingBytes, 128)
	}
	h.p.Scheduler.persistentLoop(h.x, h.Tile, 1, func(work workTile) {
		total, sums := b.NewAccumulator(ptx.F32, h.groupN()), b.NewAccumulator(ptx.F32, h.groupN())
		b.For(work.firstKTile, work.endKTile, 1, func(ptx.Value) {
			consumer.Wait() // both operands' parts are stored
			stage := consumer.Index.Mul(h.stageBytes())
			var wgmmas []ptx.WGMMA
			for i, product := range kernel.BF16x6Products {
				partA, partB := tileA.Plus(stage).Plus(product.A*h.partsA.partBytes()), tileB.Plus(stage).Plus(product.B*h.partsB.partBytes())
				for step := range partRowBytes / ptx.MMAKBytes {
					wgmmas = append(wgmmas, ptx.WGMMA{TypeA: ptx.BF16, Accum: sums, A: partA.StepK(step), B: partB.StepK(step), Overwrite: i+step == 0})
				}
			}
			b.WarpgroupGEMM(1, wgmmas...)
			b.WaitWGMMA(0) // the stage has been read
			consumer.Release()
			consumer.Advance()
			for i, sum := range sums {
				total[i].Set(total[i].Add(sum))
			}
		})
		warpRow, warpColumn := work.m.Add(row).Add(warp.And(3).Mul(mmaM)), work.n.Add(column)
		bf16x6Totals{
			x: h.x, loads: [2]operandLoad{h.A, h.B}, bases: [2]ptx.Value{b.Param(&h.p.A), b.Param(&h.p.B)},
			start: work.firstKTile.Mul(h.Tile.K), end: work.endKTile.Mul(h.Tile.K),
			lines: func(piece ptx.Value) [2][]ptx.Value {
				row, column := warpRow.Add(b.LaneRow()), piece.MulAdd(2*mmaN, warpColumn).Add(b.LaneRow())
				return [2][]ptx.Value{{row, row.Add(8)}, {column, column.Add(8)}}
			},
		}.finish(total, 2*mmaN)
		w.storeFragment(work, warpRow, warpColumn, total, warp.MulAdd(stagingBytes, staging))
	})
}
