package fold

import (
	"math"

	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/cuda/kernel"
)

// The model's constants.
const (
	loadSeconds       = 0.8e-6  // from a load to its data, with memory busy
	stagedSeconds     = 0.07e-6 // both passes over a vector in shared memory
	cacheSeconds      = 0.4e-6  // a load from the second cache
	blockSeconds      = 1.22e-9 // between the starts of blocks, over the whole card
	stageSeconds      = 1.3e-6  // a further kernel, started early
	barrierSeconds    = 0.3e-6
	clusterSeconds    = 1.2e-6
	processorShare    = 2.0 // one processor's rate, over its share of the bandwidth
	clusterLoss       = 1.1 // large clusters leave some multiprocessors idle
	lineBytes         = 128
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
	usable := limits.Processors
	if c.Cluster > 2 {
		usable -= usable / 11 // a cluster stays within one group of multiprocessors, and some are left over
	}
	atOnce := min(blocks, max(usable*max(together, 1)/c.Cluster, 1)*c.Cluster)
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
	if c.Resident && c.Cluster > 1 {
		traffic *= clusterLoss * clusterLoss // registers hold too few rows to hide the exchange
	}

	merges := (math.Log2(float64(c.Count*c.Cluster)) + 4) * float64(l.kept.Width)
	if c.regroups(l.kept.Width) {
		merges = float64(2*l.kept.Width + c.Cluster + 8)
	}
	perTerm, perVector := termInstructions, 4+8*(len(l.reduced.Axes)-1)
	if l.Constants == 0 {
		perTerm = 2 * l.State
	}
	perThread := passes*rounds*float64(c.Unroll*(l.width()*perTerm+perVector)+12) + merges*float64(l.State*mergeInstructions) + 60
	perProcessor := float64(kernel.CeilDiv(blocks, usable) * c.Threads)
	issue := perThread * perProcessor * float64(limits.Processors) / (limits.FMARate / 2)

	wait := passes * rounds * loadSeconds
	if c.Staged > 0 {
		wait = loadSeconds + rounds*float64(1+c.Unroll)*stagedSeconds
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
	waves := float64(blocks) / float64(atOnce)
	wait *= (waves + math.Ceil(waves)) / 2

	// The three overlap, though never perfectly.
	seconds := gpu.LaunchSeconds + max(math.Cbrt(traffic*traffic*traffic+issue*issue*issue+wait*wait*wait), float64(blocks)*blockSeconds)
	if c.parts > 1 {
		seconds += passes*stageSeconds + float64(c.parts*l.rows*l.State*slotBytes)*8/limits.Bandwidth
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
	run := float64(lanes * l.leaderBytes())
	if !l.byColumn {
		return min(1, math.Pow(run/lineBytes, 0.2), run/12) // the next loads use the rest of the line
	}
	return min(1, math.Sqrt(run/lineBytes), run/32)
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
