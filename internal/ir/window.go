package ir

func windowOps() []Op { return nil }
