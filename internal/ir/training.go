package ir

func trainingOps() []Op { return nil }
