package fold

import (
	"math"

	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/cuda/kernel"
)

// The model's constants.
const (
	loadSeconds       = 0.8e-6 // from a load to its data, with memory busy
	stagedSeconds     = 0.3e-6 // both passes over a chunk in shared memory
	cacheSeconds      = 0.4e-6 // a load from the second cache
	barrierSeconds    = 0.3e-6
	clusterSeconds    = 1.2e-6
	processorShare    = 2.0 // one processor's rate, over its share of the bandwidth
	clusterLoss       = 1.1 // large clusters leave some multiprocessors idle
	cacheSpeedup      = 2.5
	termInstructions  = 10
	mergeInstructions = 4 // for each member of a state
)

// estimate is the most of three times: the traffic's, the instructions', and
// the waits of the blocks that run one after another.
func (l *layout) estimate(c candidate) float64 {
	limits, parts := l.limits, c.Cluster*c.parts
	blocks := l.rowBlocks(c.team) * parts
	together := min(l.threadsPerProcessor(c.team)/c.Threads, limits.SharedBytes/l.sharedBytes(c.team))
	atOnce := min(blocks, limits.Processors*max(together, 1))
	rounds := float64(kernel.CeilDiv(max(l.chunks(c.team), 1), parts))

	passes, bytes := 1.0, float64(l.Traffic)
	if l.Constants > 0 && !c.Resident && c.Staged == 0 {
		passes = 2
		read := float64(l.Shape.Count() * l.streamBytes())
		between := read // the bytes read between two reads of one element
		if c.parts == 1 {
			between *= float64(atOnce) / float64(blocks)
		}
		hits := min(1, 0.35*float64(limits.L2Bytes)/between)
		bytes += read * (1 - hits + hits/cacheSpeedup)
	}
	busy := min(1, processorShare*float64(blocks)/float64(limits.Processors))
	traffic := bytes / (limits.Bandwidth * busy * l.coalescing(c.team))
	if c.Cluster > 2 {
		traffic *= clusterLoss
	}

	merges := math.Log2(float64(c.Count * c.Cluster))
	perThread := passes*rounds*float64(c.Unroll*(l.width()*termInstructions+12)) + (merges+4)*float64(l.kept.Width*l.State*mergeInstructions) + 60
	perProcessor := float64(kernel.CeilDiv(blocks, limits.Processors) * c.Threads)
	issue := perThread * perProcessor * float64(limits.Processors) / (limits.FMARate / 2)

	wait := passes * rounds * loadSeconds
	if c.Staged > 0 {
		wait = loadSeconds + rounds*stagedSeconds
		if l.readsOthers() {
			wait += rounds * float64(c.Unroll) * cacheSeconds
		}
	}
	if c.Stride*c.Count > kernel.WarpSize {
		wait += barrierSeconds
	}
	if c.Cluster > 1 {
		wait += clusterSeconds
	}
	if c.Resident || c.Staged > 0 {
		// A block's loads, arithmetic and stores follow one another.
		wait += (traffic + issue) * float64(limits.Processors) / float64(blocks) * 0.7
	}
	wait *= float64(blocks) / float64(atOnce)

	// The three overlap, though never perfectly.
	seconds := gpu.LaunchSeconds + math.Cbrt(traffic*traffic*traffic+issue*issue*issue+wait*wait*wait)
	if c.parts > 1 {
		seconds += passes*gpu.LaunchSeconds + float64(c.parts*l.rows*l.State*slotBytes)*8/limits.Bandwidth
	}
	return seconds
}

// coalescing is the share of the bandwidth that a warp's runs of adjacent bytes allow.
func (l *layout) coalescing(t team) float64 {
	lanes := t.Count
	if l.byColumn {
		lanes = t.Stride
	}
	if l.space.Rank == 0 || lanes*l.width() >= l.space.Count(0) {
		return 1
	}
	run := float64(lanes * l.width() * l.Operands[l.Streams[0]].Type.Size())
	return min(1, math.Sqrt(run/128), run/32)
}

// readsOthers reports whether an operand besides the streams and one result varies along a row.
func (l *layout) readsOthers() bool {
	varying := 0
	for _, access := range l.reduced.Access {
		if access != kernel.Still {
			varying++
		}
	}
	return varying > len(l.Streams)+1
}

// threadsPerProcessor is how many the registers usually allow.
func (l *layout) threadsPerProcessor(t team) int {
	switch {
	case l.kept.Width > 1 || t.Unroll*l.width() > 32:
		return 512
	case t.Staged > 0 && t.Unroll*l.width() <= 16:
		return 1536
	}
	return 1024
}
