package main

import _ "github.com/tenslet/tenslet/internal/compat/cublaslt" // registers libcublasLt's functions
