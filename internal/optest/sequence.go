package optest

func sequenceFamily() Family { return Family{Name: "sequence"} }
