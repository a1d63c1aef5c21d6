package attention

// EarlyBlocks lets a test reach the kernels for more than 2^34 scores.
var EarlyBlocks = &earlyBlocks
