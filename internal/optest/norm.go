package optest

func normFamily() Family { return Family{Name: "norm"} }
