package cuda

import (
	"cmp"
	"errors"
	"runtime"
	"time"
	"unsafe"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cuda/driver"
	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/ptx"
)

// Stream is a CUDA stream of a Device.
type Stream struct {
	device  *Device
	owned   bool
	depth   int // of Begins
	binding driver.Binding
	launch  driver.Launch
}

// NewStream implements backend.Device.
func (d *Device) NewStream() (backend.Stream, error) {
	s := d.AdoptStream(0)
	err := d.within(func() (err error) {
		s.launch.Stream, err = driver.NewStream()
		return err
	})
	if err != nil {
		return nil, err
	}
	s.owned = true
	return s, nil
}

// AdoptStream wraps a caller's stream of the device's context. Close leaves it open.
func (d *Device) AdoptStream(handle driver.Stream) *Stream {
	staging := unsafe.Pointer(new([ptx.MaxParamStructBytes + 128]byte))
	return &Stream{device: d, launch: driver.Launch{Stream: handle, Params: unsafe.Add(staging, -uintptr(staging)%128)}}
}

// Handle returns the CUstream.
func (s *Stream) Handle() driver.Stream { return s.launch.Stream }

// Staging implements gpu.Stream.
func (s *Stream) Staging() unsafe.Pointer { return s.launch.Params }

// Begin locks the goroutine to its thread, which is what a context belongs to.
func (s *Stream) Begin() error {
	if s.depth == 0 {
		if s.device.closed.Load() {
			return errClosed
		}
		runtime.LockOSThread()
		if err := s.binding.Enter(s.device.context); err != nil {
			runtime.UnlockOSThread()
			return err
		}
	}
	s.depth++
	return nil
}

// End leaves the thread's context as Begin found it.
func (s *Stream) End() {
	if s.depth--; s.depth == 0 {
		s.binding.Leave()
		runtime.UnlockOSThread()
	}
}

// Within runs work between Begin and End.
func (s *Stream) Within(work func() error) error {
	if err := s.Begin(); err != nil {
		return err
	}
	defer s.End()
	return work()
}

// Upload implements backend.Stream.
func (s *Stream) Upload(dst unsafe.Pointer, src []byte) error {
	defer runtime.KeepAlive(src)
	return s.Within(func() error { return cmp.Or(s.Handle().Upload(dst, src), s.Handle().Wait()) })
}

// Download implements backend.Stream.
func (s *Stream) Download(dst []byte, src unsafe.Pointer) error {
	defer runtime.KeepAlive(dst)
	return s.Within(func() error { return cmp.Or(s.Handle().Download(dst, src), s.Handle().Wait()) })
}

// Wait implements backend.Stream.
func (s *Stream) Wait() error { return s.Within(s.Handle().Wait) }

// Capturing reports whether the stream is recording a graph, when nothing may wait on it or time it.
func (s *Stream) Capturing() (bool, error) {
	if err := s.Begin(); err != nil {
		return false, err
	}
	defer s.End()
	return s.Handle().Capturing()
}

var errAdopted = errors.New("the stream is the caller's, who may be capturing it")

// Record implements backend.Recorder, for streams that only tenslet can reach.
func (s *Stream) Record(queue func() error) (backend.Recording, error) {
	if !s.owned {
		return nil, errAdopted
	}
	graph, err := s.Handle().Capture(queue)
	if err != nil {
		return nil, err
	}
	return recording{s, graph}, nil
}

type recording struct {
	stream *Stream
	graph  driver.Graph
}

func (r recording) Replay() error { return r.graph.Launch(r.stream.Handle()) }
func (r recording) Close() error  { return r.stream.device.within(r.graph.Destroy) }

// Close implements backend.Stream.
func (s *Stream) Close() error {
	if !s.owned {
		return nil
	}
	s.owned = false
	return s.device.within(s.Handle().Destroy)
}

// headStart is how long the GPU idles before timed work, while the host queues about 60 launches.
const headStart = 300 * time.Microsecond

// idle is a kernel that lasts a given number of cycles.
type idle struct{}

type idleParams struct{ Cycles int32 }

func (idle) Name() string { return "idle" }

func (idle) Generate(b *ptx.Builder, p *idleParams) {
	b.Threads = 32
	start := b.Special("%clock")
	b.DoWhile(func() ptx.Value { return b.Special("%clock").Sub(start).Within(b.Param(&p.Cycles)) })
}

// Time implements backend.Stream, with a pair of events.
func (s *Stream) Time(queue func() error) (elapsed time.Duration, err error) {
	wait, err := (&gpu.Program[idleParams]{
		Kernel: idle{}, Params: idleParams{int32(headStart.Seconds() / s.device.limits.CycleSeconds())},
		Bind: func(*idleParams, *backend.Frame) error { return nil },
	}).Build(s.device)
	if err != nil {
		return 0, err
	}
	if err := s.Begin(); err != nil {
		return 0, err
	}
	defer s.End()
	var events [2]driver.Event
	for i := range events {
		if events[i], err = driver.NewEvent(); err != nil {
			return 0, err
		}
		defer func() { err = errors.Join(err, events[i].Destroy()) }()
	}
	if err := errors.Join(wait.Launch(&backend.Frame{Stream: s}), events[0].Record(s.Handle())); err != nil {
		return 0, err
	}
	if err := errors.Join(queue(), events[1].Record(s.Handle())); err != nil {
		return 0, err
	}
	return events[1].Since(events[0])
}
