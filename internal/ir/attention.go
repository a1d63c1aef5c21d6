package ir

func attentionOps() []Op { return nil }
