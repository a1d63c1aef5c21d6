package ir

func normOps() []Op { return nil }
