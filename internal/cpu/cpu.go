// Package cpu is the CPU back end.
package cpu

import (
	"fmt"
	"slices"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu/attention"
	"github.com/tenslet/tenslet/internal/cpu/compact"
	"github.com/tenslet/tenslet/internal/cpu/dense"
	"github.com/tenslet/tenslet/internal/cpu/depthwise"
	"github.com/tenslet/tenslet/internal/cpu/index"
	"github.com/tenslet/tenslet/internal/cpu/integer"
	"github.com/tenslet/tenslet/internal/cpu/isa"
	"github.com/tenslet/tenslet/internal/cpu/norm"
	"github.com/tenslet/tenslet/internal/cpu/pointwise"
	"github.com/tenslet/tenslet/internal/cpu/scaled"
	"github.com/tenslet/tenslet/internal/cpu/sequence"
	"github.com/tenslet/tenslet/internal/cpu/training"
	"github.com/tenslet/tenslet/internal/cpu/window"
	"github.com/tenslet/tenslet/internal/cpu/workers"
	"github.com/tenslet/tenslet/internal/lower"
)

// Device is the CPU, with a thread pool.
type Device struct {
	backend.Host
	info    backend.Info
	solvers []backend.Solver
	threads int
}

// New returns the CPU with the given thread count; 0 means TENSLET_THREADS, or else GOMAXPROCS.
func New(threads int) *Device {
	pool := workers.NewPool(threads)
	name := fmt.Sprintf("%s, %v, %d threads", isa.Processor().Model, isa.Active(), pool.Threads())
	return &Device{
		info:    backend.Info{Kind: "cpu", Name: name, Fingerprint: name, HostMemory: true},
		threads: pool.Threads(),
		solvers: slices.Concat(
			dense.Solvers(pool), depthwise.Solvers(pool), compact.Solvers(), pointwise.Solvers(pool), integer.Solvers(pool), norm.Solvers(pool), window.Solvers(pool),
			sequence.Solvers(pool), attention.Solvers(pool), lower.CompactAttention(), training.Solvers(pool), index.Solvers(pool), scaled.Solvers(pool)),
	}
}

// Info implements backend.Device.
func (d *Device) Info() backend.Info { return d.info }

// Solvers implements backend.Device.
func (d *Device) Solvers() []backend.Solver { return d.solvers }
