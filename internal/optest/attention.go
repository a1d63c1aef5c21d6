package optest

func attentionFamily() Family { return Family{Name: "attention"} }
