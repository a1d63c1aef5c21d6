package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"

	"github.com/tenslet/tenslet/internal/backend"
	"github.com/tenslet/tenslet/internal/cpu"
	"github.com/tenslet/tenslet/internal/cuda"
	"github.com/tenslet/tenslet/internal/optest"
)

// servedRow is a problem for serve, with the values of any operands that must not be random.
type servedRow struct {
	Problem string
	Data    map[string][]float64
	// FastAccum allows fast FP8 accumulation. Promoted sums are always allowed.
	FastAccum        bool
	Nondeterministic bool
}

type servedChoice struct {
	Name     string  `json:"name"`
	Estimate float64 `json:"estimate"`
}

// preparedRow has a row's checked choices, the cost model's first, or an error. They take turns on so many copies of the tensors.
type preparedRow struct {
	Choices []servedChoice `json:"choices"`
	Copies  int            `json:"copies"`
	Error   string         `json:"error"`
}

// server times tenslet in turns with a peer in another process: see checks/gpu/served.py.
type server struct {
	device backend.Device
	// solvers is a regular expression.
	solvers string
	// A row's copies take about rotatedBytes.
	choices, rotatedBytes int
}

// serve speaks JSON. It answers a list of servedRow, which replace any earlier ones, with one of
// preparedRow. It answers [row, choice, passes] with the seconds of one run.
func (s server) serve(in io.Reader, out io.Writer) (err error) {
	decoder, encoder := json.NewDecoder(in), json.NewEncoder(out)
	var served servedRows
	defer func() { err = errors.Join(err, served.close()) }()
	for err == nil && decoder.More() {
		var request json.RawMessage
		if err := decoder.Decode(&request); err != nil {
			return err
		}
		var answer any
		if rows := []servedRow(nil); json.Unmarshal(request, &rows) == nil {
			err = served.close()
			served = s.prepareAll(rows)
			answer = served.prepared
		} else {
			answer, err = served.seconds(request)
		}
		if err == nil {
			err = encoder.Encode(answer)
		}
	}
	return err
}

// servedRows is the latest list of rows.
type servedRows struct {
	rotations []rotation
	prepared  []preparedRow
}

func (s server) prepareAll(rows []servedRow) servedRows {
	served := servedRows{make([]rotation, len(rows)), make([]preparedRow, len(rows))}
	var group sync.WaitGroup
	for i, row := range rows {
		group.Go(func() { served.prepared[i] = s.prepare(&served.rotations[i], row) })
	}
	group.Wait()
	return served
}

func (s servedRows) seconds(request json.RawMessage) (float64, error) {
	var numbers [3]uint
	if err := json.Unmarshal(request, &numbers); err != nil {
		return 0, fmt.Errorf("%s is no list of rows: %w", request, err)
	}
	row, choice, passes := numbers[0], numbers[1], numbers[2]
	if row >= uint(len(s.prepared)) || choice >= uint(len(s.prepared[row].Choices)) || passes == 0 {
		return 0, fmt.Errorf("%v names no choice, or no passes", numbers)
	}
	return s.rotations[row].seconds(s.rotations[row].plans[choice], int(passes))
}

func (s servedRows) close() (err error) {
	for i := range s.rotations {
		err = errors.Join(err, s.rotations[i].close())
	}
	return err
}

func (s server) prepare(r *rotation, row servedRow) preparedRow {
	if r.spec, r.allow = (optest.Case{Data: row.Data}), backend.PromotedAccum; row.FastAccum {
		r.allow |= backend.FastAccum
	}
	if row.Nondeterministic {
		r.allow |= backend.Nondeterministic
	}
	err := r.prepare(s.device, row.Problem, s.solvers, s.choices)
	if err == nil {
		err = r.copyTensors(s.rotatedBytes)
	}
	if err != nil {
		return preparedRow{Error: err.Error()}
	}
	prepared := preparedRow{Copies: len(r.sets)}
	for _, p := range r.plans {
		prepared.Choices = append(prepared.Choices, servedChoice{p.ChoiceID.String(), p.Seconds})
	}
	return prepared
}

// extendedSolvers leaves out those that copy operands, or use no tensor cores.
const extendedSolvers = `^dense\.(scaled|promoted|wgmma|multistage)$|^attention\.(decode|wgmma|mma|fused|fp8|bf16x6)$`

// serveOn serves standard input on a kind of device. The CPU is for testing the peer's side.
func serveOn(kind string, choices int) error {
	if kind == "cpu" {
		return server{cpu.New(1), "", choices, 0}.serve(os.Stdin, os.Stdout)
	}
	if kind != "cuda" {
		return fmt.Errorf("-serve takes cuda or cpu, not %q", kind)
	}
	device, err := cuda.Open(0, 0)
	if err != nil {
		return err
	}
	return server{device, extendedSolvers, choices, 4 * device.Limits().L2Bytes}.serve(os.Stdin, os.Stdout)
}
