package ref

// winogradError bounds the extra error of each result under backend.Winograd.
func winogradError(*convolution) func(at []int) float64 { return nil }
