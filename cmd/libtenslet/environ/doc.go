// Package environ gives Go the host's environment as it is when the core loads.
// By itself a Go library sees the one that the process started with, and misses
// what the host has set since, such as through Python's os.environ.
//
// Packages start in the order of their paths, each once its imports have. This
// one imports so little that it starts before os, and so before any reader.
package environ
