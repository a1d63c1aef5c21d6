package bench

import "fmt"

// Diffusion lists, as problem lines, the distinct layers of Stable Diffusion's UNet, in versions 1.5 and XL, and of its VAE.
// They make one image of side × side pixels, in f16, with the images in a layout: nchw or nhwc.
func Diffusion(side int, layout string) (layers []string) {
	seen := map[string]bool{}
	add := func(format string, args ...any) {
		if line := fmt.Sprintf(format, args...); !seen[line] {
			seen[line], layers = true, append(layers, line)
		}
	}
	conv := func(batch, in, out, size, taps int, window string) {
		add("conv x=f16[%d,%d,%d,%[3]d]:%s w=f16[%d,%[2]d,%[6]d,%[6]d]:%[4]s %[7]s program=add(x0,x1) in=f16[1,%[5]d,1,1]", batch, in, size, layout, out, taps, window)
	}
	groupNorm := func(batch, channels, size int) {
		pixels, group := size*size, channels/32
		strides := map[string]string{"nhwc": fmt.Sprintf(":(%d,%d,1,%d)", pixels*channels, group, channels)}[layout]
		add("norm x=f16[%d,32,%d,%d]%s y=f16[%[1]d,32,%d,%d]%s axes=2,3 scale=f16[1,32,%[2]d,1] bias=f16[1,32,%[2]d,1] epsilon=1e-5 program=mul(x0,sigmoid(x0))", batch, group, pixels, strides)
	}
	linear := func(rows, in, out int) {
		add("matmul a=f16[%d,%d] b=f16[%[2]d,%d]:t program=add(x0,x1) in=f16[%[3]d]", rows, in, out)
	}
	attention := func(batch, heads, queries, keys, width int) {
		tensor := func(length int) string {
			return fmt.Sprintf("f16[%d,%d,%d,%d]:(%d,%[4]d,%[6]d,1)", batch, heads, length, width/heads, length*width, width)
		}
		add("attention q=%s k=%s", tensor(queries), tensor(keys))
	}
	resnet := func(batch, in, out, size int) {
		groupNorm(batch, in, size)
		conv(batch, in, out, size, 3, "pad=1")
		if in != out {
			conv(batch, in, out, size, 1, "")
		}
	}

	// The UNet runs with and without the prompt, of 77 tokens. On its way up, a level takes skip connections from its own and the next.
	const batch, tokens = 2, 77
	latent, widths := side/8, []int{320, 320, 640, 1280, 1280, 1280}
	conv(batch, 4, widths[0], latent, 3, "pad=1")
	conv(batch, widths[0], 4, latent, 3, "pad=1")
	for level := range 4 {
		above, width, below, size := widths[level], widths[level+1], widths[level+2], latent>>level
		for _, in := range []int{above, width, width + above, 2 * width, width + below} {
			resnet(batch, in, width, size)
		}
		conv(batch, width, width, size, 3, "pad=1 stride=2")
		linear(batch, 1280, width)
		add("norm x=f16[%d,%d] axes=1 scale=f16[1,%[2]d] bias=f16[1,%[2]d] epsilon=1e-5", batch*size*size, width)
		for _, sizes := range [][2]int{{width, width}, {width, 8 * width}, {4 * width, width}} {
			linear(batch*size*size, sizes[0], sizes[1])
		}
		for _, version := range []struct{ heads, context int }{{8, 768}, {width / 64, 2048}} {
			linear(batch*tokens, version.context, width)
			attention(batch, version.heads, size*size, size*size, width)
			attention(batch, version.heads, size*size, tokens, width)
		}
	}

	conv(1, 4, 512, latent, 3, "pad=1")
	conv(1, 512, 8, latent, 3, "pad=1")
	conv(1, 3, 128, side, 3, "pad=1")
	conv(1, 128, 3, side, 3, "pad=1")
	linear(latent*latent, 512, 512)
	attention(1, 1, latent*latent, latent*latent, 512)
	widths = []int{128, 128, 256, 512, 512, 512}
	for level := range 4 {
		for _, in := range widths[level : level+3] {
			resnet(1, in, widths[level+1], side>>level)
		}
		conv(1, widths[level+1], widths[level+1], side>>level, 3, "stride=2 pad=0 padafter=1")
	}
	return layers
}
