package ir

func sequenceOps() []Op { return nil }
