// Command libtenslet is built as the shared library that holds the one Go
// runtime behind every C library; see `make dist`. Each front joins it through
// a file that imports it.
package main

func main() {}
