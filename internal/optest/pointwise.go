package optest

func pointwiseFamily() Family { return Family{Name: "pointwise"} }
