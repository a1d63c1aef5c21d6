package cuda

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/tenslet/tenslet/internal/background"
	"github.com/tenslet/tenslet/internal/diskcache"
	"github.com/tenslet/tenslet/internal/dynlib"
	"github.com/tenslet/tenslet/internal/logging"
)

// Even with its machine code on disk, a kernel takes milliseconds to generate and load. So a program that
// meets new shapes as it runs can have the kernels of its earlier runs loaded in the background.

// PreloadCache holds each program's list of kernels and its notes, and each kernel's image. Keys
// have the library's build ID, since they name a kernel by its configuration and not by its PTX.
var PreloadCache = &diskcache.Store{Name: "preload-v1", MaxBytes: 256 << 20}

const (
	maxPreloaded = 256
	// preloadBudget ends a preload for which the driver's own cache has lost the kernels.
	preloadBudget = 3 * time.Second
)

// preloader keeps the list of the kernels that this program has used on a device.
type preloader struct {
	device *Device
	prefix string

	mu sync.Mutex
	// used has the keys of this run, and earlier those of the runs before it.
	used, earlier []string
	// saving serialises the writes of the list, of which saved keys of this run are on disk.
	saving sync.Mutex
	saved  int
}

// Preload starts loading the kernels that this program has used before, and has d remember those
// that it uses now. It must precede any plan. It does nothing where the library has no build ID.
func (d *Device) Preload() {
	build := dynlib.BuildID()
	if build == "" {
		return
	}
	p := &preloader{device: d, prefix: fmt.Sprintln(build, d.codeKey, d.info.Fingerprint)}
	if text, ok := PreloadCache.Get(p.listKey()); ok && json.Unmarshal(text, &p.earlier) == nil {
		background.Go(p.loadEarlier)
	}
	d.preloader = p
}

// listKey knows a program by its name and its first argument that is no option, which for an interpreter is the script.
func (p *preloader) listKey() []byte {
	words := slices.DeleteFunc(slices.Clone(os.Args), func(word string) bool { return strings.HasPrefix(word, "-") })
	return fmt.Appendf(nil, "%sprogram %q", p.prefix, words[:min(len(words), 2)])
}

func (p *preloader) imageKey(key string) []byte { return []byte(p.prefix + "kernel " + key) }

func (p *preloader) loadEarlier(ctx context.Context) {
	start, count := time.Now(), 0
	for _, key := range p.earlier {
		if ctx.Err() != nil || time.Since(start) > preloadBudget {
			break
		}
		if im, ok := p.stored(key); ok {
			if _, _, err := p.device.loadOnce(key, func(k *kernel) error { return p.device.loadImage(k, im) }); err != nil {
				break
			}
			count++
		}
	}
	logging.Infof("preloaded %d kernels in %v", count, time.Since(start).Round(time.Millisecond))
}

// stored reads a kernel's entry: a line of JSON, and then its code. A nil p has none.
func (p *preloader) stored(key string) (im image, ok bool) {
	if p == nil {
		return im, false
	}
	entry, ok := PreloadCache.Get(p.imageKey(key))
	header, code, _ := bytes.Cut(entry, []byte{'\n'})
	im.code = code
	return im, ok && json.Unmarshal(header, &im) == nil
}

func (p *preloader) store(key string, im image) {
	if header, err := json.Marshal(im); p != nil && err == nil {
		background.Go(func(context.Context) {
			_ = PreloadCache.Put(p.imageKey(key), slices.Concat(header, []byte{'\n'}, im.code)) // a cache that cannot be written costs only time
		})
	}
}

// use notes that a plan has needed a kernel for the first time.
func (p *preloader) use(key string) {
	if p == nil {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.used) == maxPreloaded {
		return
	}
	if p.used = append(p.used, key); !slices.Contains(p.earlier, key) {
		background.Go(p.save)
	}
}

// save puts this run's kernels first, so that those which have fallen out of use are the ones to be dropped.
func (p *preloader) save(context.Context) {
	p.saving.Lock()
	defer p.saving.Unlock()
	p.mu.Lock()
	keys := slices.Clone(p.used)
	p.mu.Unlock()
	if len(keys) == p.saved {
		return
	}
	p.saved = len(keys)
	for _, key := range p.earlier {
		if len(keys) < maxPreloaded && !slices.Contains(keys[:p.saved], key) {
			keys = append(keys, key)
		}
	}
	if text, err := json.Marshal(keys); err == nil {
		_ = PreloadCache.Put(p.listKey(), text) // as above
	}
}

// Remember keeps a note for this program's later runs, if d preloads.
func (d *Device) Remember(key string, note []byte) {
	if p := d.preloader; p != nil {
		background.Go(func(context.Context) {
			_ = PreloadCache.Put(p.noteKey(key), note) // as above
		})
	}
}

// Recall returns a note that Remember was given.
func (d *Device) Recall(key string) ([]byte, bool) {
	if d.preloader == nil {
		return nil, false
	}
	return PreloadCache.Get(d.preloader.noteKey(key))
}

func (p *preloader) noteKey(key string) []byte { return append(p.listKey(), " note "+key...) }
