package main

import _ "github.com/tenslet/tenslet/internal/compat/cudnn" // registers libcudnn's functions
