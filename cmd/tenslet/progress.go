package main

import (
	"os"
	"strings"
	"time"

	"golang.org/x/term"
)

// progress is a bar on standard error, drawn only if that is a terminal.
type progress struct {
	app         *app
	width       int // of the terminal; 0 if there is none
	done, total int
	drawn       time.Time
}

func (a *app) newProgress(total int) *progress {
	p := &progress{app: a, total: total}
	if file, ok := a.log.(*os.File); ok && os.Getenv("TERM") != "dumb" {
		p.width, _, _ = term.GetSize(int(file.Fd()))
	}
	return p
}

// next shows that work on one more item starts.
func (p *progress) next(label string) {
	const cells, fixed = 24, 44
	if p.done++; p.width <= fixed || time.Since(p.drawn) < 50*time.Millisecond {
		return
	}
	filled := cells * min(p.done-1, p.total) / max(p.total, 1)
	p.app.logf("\r\x1b[K[%s%s] %d/%d %.*s", strings.Repeat("#", filled), strings.Repeat(" ", cells-filled), p.done, p.total, p.width-fixed, label)
	p.drawn = time.Now()
}

// clear removes the bar, so that other output can be written.
func (p *progress) clear() {
	if !p.drawn.IsZero() {
		p.app.logf("\r\x1b[K")
		p.drawn = time.Time{}
	}
}
