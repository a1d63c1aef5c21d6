package main

type problem struct{ name, line string }

const (
	image      = "[24,256,56,56]"
	tokens     = "[16384,1024]"
	perChannel = "=f32[1,256,1,1]"
	batch      = " axes=0,2,3 epsilon=1e-5 scale" + perChannel + " mean" + perChannel + " invstd" + perChannel
	layer      = " axes=1 epsilon=1e-5 scale=f32[1,1024] mean=f32[16384,1] invstd=f32[16384,1]"
	stem       = "[32,64,112,112]"
	pooled     = "[32,64,56,56]"
	window     = " size=3 stride=2 pad=1"
)

// Each problem moves well over 64 MB, so that most level 3 caches cannot hold it.
var problems = []problem{
	{"map: ReLU", "map program=relu(x0) in=f32" + image},
	{"map: bias, residual, ReLU, NCHW", "map program=relu(add(add(x0,x1),x2)) in=f32" + image + ",f32[256,1,1],f32" + image},
	{"map: bias, residual, ReLU, NHWC", "map program=relu(add(add(x0,x1),x2)) in=f32" + image + ":nhwc,f32[256,1,1],f32" + image + ":nhwc"},
	{"map: bias, GELU", "map program=gelu(add(x0,x1)) in=f32" + tokens + ",f32[1024]"},
	{"map: swish, bf16", "map program=mul(x0,sigmoid(x0)) in=bf16[32768,1024]"},
	{"map: f32 to f16", "map program=x0 in=f32" + image + " out=f16" + image},
	{"map: NCHW to NHWC", "map program=x0 in=f32" + image + " out=f32" + image + ":nhwc"},
	{"map: NHWC to NCHW, f16", "map program=x0 in=f16[48,256,56,56]:nhwc out=f16[48,256,56,56]"},
	{"reduce: sum of all", "reduce in=f32[32768,1024] out=f32[1,1]"},
	{"reduce: bias gradient, NCHW", "reduce in=f32[48,256,56,56] out" + perChannel},
	{"reduce: bias gradient, NHWC", "reduce in=f32[48,256,56,56]:nhwc out" + perChannel},
	{"reduce: row argmax", "reduce by=max in=f32[32768,1000] out=f32[32768,1] indices=i32[32768,1]"},
	{"softmax: rows of 1024", "softmax axes=1 x=f32" + tokens},
	{"softmax: rows of 128", "softmax axes=1 x=f32[131072,128]"},
	{"softmax: rows of 50257", "softmax axes=1 x=f32[320,50257]"},
	{"softmax: 21 channels, NCHW", "softmax axes=1 x=f32[12,21,256,256]"},
	{"softmax: backward", "softmax-backward axes=1 y=f32" + tokens},
	{"norm: layer", "norm bias=f32[1,1024] x=f32" + tokens + layer},
	{"norm: layer, backward", "norm-backward dscale=f32[1,1024] dbias=f32[1,1024] x=f32" + tokens + " dx=f32" + tokens + layer},
	{"norm: RMS, bf16", "norm rms axes=1 epsilon=1e-5 x=bf16[8192,4096] scale=bf16[1,4096]"},
	{"norm: group, NCHW", "norm axes=2,3 epsilon=1e-5 x=f32[24,32,8,3136] scale=f32[1,32,8,1] bias=f32[1,32,8,1]"},
	{"norm: group, NHWC", "norm axes=2,3 epsilon=1e-5 x=f32[24,32,8,3136]:(802816,8,1,256) y=f32[24,32,8,3136]:(802816,8,1,256) scale=f32[1,32,8,1] bias=f32[1,32,8,1]"},
	{"norm: batch, NCHW", "norm bias" + perChannel + " x=f32" + image + batch},
	{"norm: batch, NHWC", "norm bias" + perChannel + " x=f32" + image + ":nhwc" + batch},
	{"norm: batch, backward, NCHW", "norm-backward dscale" + perChannel + " dbias" + perChannel + " x=f32" + image + " dx=f32" + image + batch},
	{"norm: batch, backward, NHWC", "norm-backward dscale" + perChannel + " dbias" + perChannel + " x=f32" + image + ":nhwc dx=f32" + image + ":nhwc" + batch},
	{"pool: max 3×3/2, NCHW", "pool x=f32" + stem + window},
	{"pool: max 3×3/2, NHWC", "pool x=f32" + stem + ":nhwc" + window},
	{"pool: max with indices, NCHW", "pool x=f32" + stem + " indices=u8" + pooled + window},
	{"pool: max with indices, NHWC", "pool x=f32" + stem + ":nhwc indices=u8" + pooled + ":nhwc" + window},
	{"pool: max, backward, NCHW", "pool-backward dx=f32" + stem + " indices=u8" + pooled + window},
	{"pool: max, backward, NHWC", "pool-backward dx=f32" + stem + ":nhwc indices=u8" + pooled + ":nhwc" + window},
	{"pool: average 2×2/2, NCHW", "pool mode=average size=2 stride=2 x=f32" + stem},
	{"pool: average 2×2/2, NHWC", "pool mode=average size=2 stride=2 x=f32" + stem + ":nhwc"},
	{"pool: average, backward, NCHW", "pool-backward mode=average size=2 stride=2 dx=f32" + stem},
	{"pool: average, backward, NHWC", "pool-backward mode=average size=2 stride=2 dx=f32" + stem + ":nhwc"},
	{"pool: global average, NCHW", "pool mode=average size=7 x=f32[256,2048,7,7]"},
	{"pool: global average, NHWC", "pool mode=average size=7 x=f32[256,2048,7,7]:nhwc"},
	{"lrn: 5 channels, NCHW", "lrn size=5 alpha=1e-4 beta=0.75 k=2 x=f32[64,96,55,55]"},
	{"lrn: 5 channels, NHWC", "lrn size=5 alpha=1e-4 beta=0.75 k=2 x=f32[64,96,55,55]:nhwc"},
}
