package main

import _ "github.com/tenslet/tenslet/internal/compat/miopen" // registers libMIOpen's functions
