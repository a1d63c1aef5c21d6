package main

import _ "github.com/tenslet/tenslet/internal/compat/hip" // registers libamdhip64's functions
