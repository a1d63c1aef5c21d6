//go:build !amd64

package training

func activeFiller() filler { return fillPortable }
