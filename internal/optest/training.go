package optest

func trainingFamily() Family { return Family{Name: "training"} }
