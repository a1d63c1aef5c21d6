// Package sim interprets PTX kernels, so that they can be tested with no GPU.
//
// It is stricter than a GPU. Every access is checked for bounds and alignment.
// Registers and shared memory start as NaNs. Each warp runs until it must wait,
// so a missing barrier shows. An asynchronous copy poisons its destination when it
// starts, and reads its source as late as is allowed. A deadlock is an error
// that says who waits for what. It does not model time, caches or bank conflicts.
package sim

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/tenslet/tenslet/internal/ptx"
)

const (
	// maxSteps ends a launch that seems to loop for ever, after about a minute.
	maxSteps = 1 << 30
	// maxIdlePolls is how often warps may poll memory that nothing changes.
	maxIdlePolls = 1 << 18
)

// Launch is one run of a Program.
type Launch struct {
	Grid   [3]int
	Params []byte
	Memory *Memory
	// Resident is how many blocks may run at once. A block starts early only
	// when those before it wait on memory.
	Resident int
	// BankConflict, if not nil, is called for each load, store, ldmatrix or cp.async of a warp that has one.
	BankConflict func(opcode string)
	// AlignAddends makes an MMA truncate each product, and not only their sum. It is several times slower.
	AlignAddends bool
}

// fault is an error in a kernel. It unwinds to Run or Decode, which return it.
type fault string

func failf(format string, args ...any) { panic(fault(fmt.Sprintf(format, args...))) }

// machine is the state of a launch.
type machine struct {
	*Program
	Launch
	global    addressSpace
	writers   writers
	clusters  []*cluster
	started   int // clusters
	current   *warp
	transfers []transfer
	columns   []kVector // scratch for wgmma
	steps     int
	// gridMemory is what the driver gives a cooperative launch.
	gridMemory []byte
	// polled says that a warp went round a polling loop in this round.
	polled    bool
	idlePolls int
}

// Run executes the kernel to its end. It is safe for concurrent use.
func (p *Program) Run(l Launch) (err error) {
	switch {
	case min(l.Grid[0], l.Grid[1], l.Grid[2]) < 1 || l.Grid[0]%p.clusterSize != 0:
		return fmt.Errorf("%s: a grid of %v blocks in clusters of %d", p.kernel.Name, l.Grid, p.clusterSize)
	case p.kernel.Cooperative && l.Grid[0]*l.Grid[1]*l.Grid[2] > l.Resident:
		return fmt.Errorf("%s: %w: %v, where %d fit", p.kernel.Name, ptx.ErrTooManyBlocks, l.Grid, l.Resident)
	case len(l.Params) < p.kernel.ParamBytes:
		return fmt.Errorf("%s: %d bytes of parameters, not %d", p.kernel.Name, len(l.Params), p.kernel.ParamBytes)
	}
	m := &machine{Program: p, Launch: l, global: l.Memory.snapshot(), writers: writers{pages: map[uint64]*[pageBytes]int32{}}}
	if p.kernel.Cooperative {
		m.gridMemory = make([]byte, 8)
		own := Memory{ranges: m.global.ranges}
		own.Add(m.gridMemory)
		m.global = own.snapshot()
	}
	defer func() {
		if r := recover(); r != nil {
			err = fmt.Errorf("%s: %v", p.kernel.Name, r)
			if w := m.current; w != nil {
				err = fmt.Errorf("%w\n\tin %v at %s", err, w, p.describe(w.pc))
			}
		}
	}()
	return m.run()
}

func (m *machine) run() error {
	for len(m.clusters) > 0 || m.admit() {
		m.polled = false
		advanced := m.round()
		switch {
		case m.steps > maxSteps:
			return m.stuck(fmt.Sprintf("no end after %d instructions", m.steps))
		case m.idlePolls > maxIdlePolls:
			return m.stuck("deadlock: polling memory that nothing changes")
		case m.polled:
			if !m.finishTransfer(false) {
				m.admit()
			}
		case !advanced && !m.finishTransfer(true):
			return m.stuck("deadlock")
		}
	}
	return nil
}

// round runs each warp until it must wait, and reports whether any advanced.
func (m *machine) round() bool {
	before := m.steps
	for _, c := range m.clusters {
		for _, w := range c.warps {
			if w.alive != 0 {
				m.current = w
				w.run()
			}
		}
	}
	m.current = nil
	m.clusters = slices.DeleteFunc(m.clusters, func(c *cluster) bool {
		if c.liveWarps == 0 {
			m.idle.Put(c)
			return true
		}
		return false
	})
	return m.steps != before
}

// admit starts the next cluster, if there is one and it has room.
func (m *machine) admit() bool {
	first := m.started * m.clusterSize
	if first == m.Grid[0]*m.Grid[1]*m.Grid[2] || len(m.clusters) >= max(m.Resident/m.clusterSize, 1) {
		return false
	}
	c, ok := m.idle.Get().(*cluster)
	if !ok {
		c = m.newCluster()
	}
	c.reset(m, first)
	m.clusters, m.started = append(m.clusters, c), m.started+1
	return true
}

// stuck describes what each warp waits for.
func (m *machine) stuck(reason string) error {
	var text strings.Builder
	fmt.Fprintf(&text, "%s: %s", m.kernel.Name, reason)
	for _, c := range m.clusters[:min(len(m.clusters), 2)] {
		for _, b := range c.blocks {
			for _, w := range b.warps {
				for _, p := range w.paths {
					fmt.Fprintf(&text, "\n\t%v lanes %08x at %s", w, p.mask, m.describe(p.pc))
					if in := &m.code[p.pc]; in.converge && p.mask != w.alive {
						text.WriteString(" waits for its other lanes")
					} else if in.explain != nil {
						text.WriteString(" waits for " + in.explain(w, p.mask))
					}
				}
			}
		}
	}
	return errors.New(text.String())
}
