// Command fit fits the cost model of dense.multistage to a GPU without wgmma, or to one that
// TENSLET_CUDA_CARD holds to such a card. It times the plausible configurations on ResNet-50's layers and on
// matmuls, checks the chosen and the fastest, and prints the constants for igemm.Multistage with what they would gain.
//
//	go run ./bench/fit [-choices N] [-save times.json]
//	go run ./bench/fit -load times.json
//	TENSLET_CUDA_CARD=rtx3090 go run ./bench/fit -wgmma nhwc,nchw
//
// With -load it needs no GPU. With -wgmma it fits nothing, but compares a held Hopper GPU with itself on ResNet-50.
package main

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"math"
	"os"
	"strings"

	"github.com/tenslet/tenslet/internal/cuda/gpu"
	"github.com/tenslet/tenslet/internal/cuda/igemm"
)

const solver = "dense.multistage"

// timings is what -save writes.
type timings struct {
	Version  int
	Device   string
	Limits   gpu.Limits
	Problems []problemTimes
}

const timingsVersion = 1

type problemTimes struct {
	Problem string
	Seconds map[string]float64 // by configuration
}

func main() {
	choices := flag.Int("choices", 12, "time this many configurations of each problem")
	save, load := flag.String("save", "", "write the times to this file"), flag.String("load", "", "fit the times in this file, and time nothing")
	layouts := flag.String("wgmma", "", "time ResNet-50 in these `layouts` beside the GPU's own kernels")
	flag.Parse()
	var err error
	if *layouts != "" {
		err = compareWithWGMMA(os.Stdout, strings.Split(*layouts, ","))
	} else {
		err = run(os.Stdout, *choices, *save, *load)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "fit:", err)
		os.Exit(1)
	}
}

func run(out io.Writer, choices int, save, load string) error {
	igemm.MaxChoices = math.MaxInt32
	var times timings
	var err error
	if load != "" {
		times, err = read(load)
	} else {
		times, err = measure(choices)
	}
	if len(times.Problems) == 0 {
		return errors.Join(err, errors.New("there are no times to fit"))
	}
	if save != "" {
		text, jsonErr := json.MarshalIndent(times, "", " ")
		err = errors.Join(err, jsonErr, os.WriteFile(save, text, 0o644))
	}
	return errors.Join(err, report(out, &times))
}

func read(path string) (times timings, err error) {
	text, err := os.ReadFile(path)
	if err == nil {
		err = json.Unmarshal(text, &times)
	}
	if err == nil && times.Version != timingsVersion {
		err = fmt.Errorf("%s is of version %d, not %d", path, times.Version, timingsVersion)
	}
	if err != nil {
		return timings{}, err
	}
	return times, nil
}
