package main

import (
	"bytes"
	"fmt"
	"image"
	"image/color"
	"image/draw"
	"image/png"
	"math"
	"os"

	"golang.org/x/image/font"
	"golang.org/x/image/font/basicfont"
	"golang.org/x/image/math/fixed"
)

// The plot's area, and the greatest loss that it shows: a little over that of guessing, ln 10.
const (
	left, right, top, bottom = 56, 780, 40, 400
	maxLoss                  = 2.5
)

type chart struct{ *image.RGBA }

// writeCurve draws each step's loss, and its running mean, as a PNG file.
func writeCurve(path string, losses []float64, epochs int) error {
	c := chart{image.NewRGBA(image.Rect(0, 0, right+20, bottom+48))}
	c.fill(c.Bounds(), color.White)
	grid := color.Gray{Y: 222}
	for loss := 0.0; loss <= maxLoss; loss += 0.25 {
		y := heightOf(loss)
		c.fill(image.Rect(left, y, right, y+1), grid)
		c.text(left-36, y+4, fmt.Sprintf("%.2f", loss))
	}
	for epoch := 0; epoch <= epochs; epoch += 1 + epochs/20 {
		x := left + (right-left)*epoch/epochs
		c.fill(image.Rect(x, top, x+1, bottom), grid)
		c.text(x-3, bottom+18, fmt.Sprint(epoch))
	}
	c.text(left, top-16, "Training loss (cross-entropy) of each batch, and its running mean")
	c.text((left+right)/2-18, bottom+38, "epoch")
	smooth := make([]float64, len(losses))
	for i := range smooth {
		reach := min(i, len(losses)/60)
		smooth[i] = mean(losses[i-reach : min(i+reach+1, len(losses))])
	}
	c.line(losses, 1, color.RGBA{169, 196, 236, 255})
	c.line(smooth, 2, color.RGBA{37, 99, 184, 255})

	var file bytes.Buffer
	if err := png.Encode(&file, c); err != nil {
		return err
	}
	return os.WriteFile(path, file.Bytes(), 0o666)
}

func heightOf(loss float64) int {
	if math.IsNaN(loss) {
		return top
	}
	return bottom - int((bottom-top)*min(loss/maxLoss, 1))
}

func (c chart) fill(area image.Rectangle, shade color.Color) {
	draw.Draw(c.RGBA, area, image.NewUniform(shade), image.Point{}, draw.Src)
}

func (c chart) text(x, y int, text string) {
	(&font.Drawer{Dst: c.RGBA, Src: image.Black, Face: basicfont.Face7x13, Dot: fixed.P(x, y)}).DrawString(text)
}

// line joins the values by steps.
func (c chart) line(values []float64, width int, shade color.Color) {
	across := func(i int) int { return left + (right-left)*i/len(values) }
	for i, value := range values {
		y, next := heightOf(value), heightOf(values[min(i+1, len(values)-1)])
		c.fill(image.Rect(across(i), y, across(i+1), y+width), shade)
		c.fill(image.Rect(across(i+1), min(y, next), across(i+1)+width, max(y, next)+width), shade)
	}
}
