package optest

func windowFamily() Family { return Family{Name: "window"} }
