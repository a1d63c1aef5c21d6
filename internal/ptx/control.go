package ptx

func (b *Builder) newLabel() Arg {
	b.labels++
	return Arg{Kind: Label, N: b.labels}
}

func (b *Builder) defineLabel(label Arg) { b.Instrs = append(b.Instrs, Instr{Args: []Arg{label}}) }

func (b *Builder) branch(label Arg, condition Value, negated bool) {
	if b.guard.Valid() {
		b.Failf("control flow inside When")
	}
	guard := b.Const(Pred, condition).InRegister().arg()
	b.Instrs = append(b.Instrs, Instr{Opcode: "bra", Args: []Arg{label}, Guard: guard, Negated: negated})
}

// When predicates each instruction of body, with no branch. It suits a load or
// a store. Values made inside are undefined where the condition is false.
func (b *Builder) When(condition Value, body func()) {
	outer := b.guard
	if outer.Valid() {
		b.guard = Value{}
		condition = outer.And(condition)
	}
	if !condition.is(1) {
		b.guard = b.Const(Pred, condition).Copy().InRegister()
	}
	body()
	b.guard = outer
}

// If runs body where the condition holds.
func (b *Builder) If(condition Value, body func()) {
	if condition.is(1) {
		body()
		return
	}
	end := b.newLabel()
	b.branch(end, condition, true)
	body()
	b.defineLabel(end)
}

// IfElse runs yes where the condition holds, and no elsewhere.
func (b *Builder) IfElse(condition Value, yes, no func()) {
	end := b.newLabel()
	b.If(condition, func() {
		yes()
		b.Emit("bra", end)
	})
	no()
	b.defineLabel(end)
}

// DoWhile runs body until the predicate that it returns is false.
func (b *Builder) DoWhile(body func() Value) {
	top := b.newLabel()
	b.defineLabel(top)
	b.Emit(`.pragma "nounroll"`) // generators unroll explicitly; more unrolling by ptxas only costs time
	b.branch(top, body(), false)
}

// While runs body as long as the condition holds.
func (b *Builder) While(condition func() Value, body func()) {
	b.If(condition(), func() {
		b.DoWhile(func() Value {
			body()
			return condition()
		})
	})
}

// For runs body with i = start, start+step, … while i < end. i has start's type.
func (b *Builder) For(start Value, end, step Operand, body func(i Value)) {
	i := b.Var(start.typ, start)
	b.While(func() Value { return i.Lt(end) }, func() {
		body(i.Copy())
		i.Set(i.Add(step))
	})
}

// ReturnIf ends the threads for which the condition holds.
func (b *Builder) ReturnIf(condition Value) { b.When(condition, func() { b.Emit("ret") }) }

// Sync is __syncthreads: it waits for all the block's threads, and orders their memory accesses.
func (b *Builder) Sync() { b.Emit("bar.sync", 0) }

// SyncNamed is Sync for a number of threads, in whole warps, on named barrier 1 to 15.
func (b *Builder) SyncNamed(barrier Operand, threads int) { b.Emit("bar.sync", barrier, threads) }

// ArriveNamed counts the warp among the threads of a SyncNamed, and does not wait.
func (b *Builder) ArriveNamed(barrier Operand, threads int) { b.Emit("bar.arrive", barrier, threads) }

// SyncWarp waits for all the warp's lanes, and orders their memory accesses.
func (b *Builder) SyncWarp() { b.Emit("bar.warp.sync", allLanes) }

const allLanes, lastLane = -1, 31

func (v Value) shuffle(mode string, lane Operand) Value {
	if v.typ.class() == Bits64 {
		low, high := v.Halves()
		return Join(low.shuffle(mode, lane), high.shuffle(mode, lane)).As(v.typ)
	}
	return v.b.Op("shfl.sync."+mode+".b32", v.typ, v.InRegister(), lane, lastLane, allLanes)
}

// ShuffleFrom is v in the given lane. All 32 lanes take part in a shuffle or a vote.
func (v Value) ShuffleFrom(lane Operand) Value { return v.shuffle("idx", lane) }

// ShuffleXor is v in the lane whose index differs from this one's by mask.
func (v Value) ShuffleXor(mask Operand) Value { return v.shuffle("bfly", mask) }

// Any is whether the predicate v holds in any lane.
func (v Value) Any() Value { return v.b.Op("vote.sync.any.pred", Pred, v.InRegister(), allLanes) }

// WaitForPriorGrids opts in to programmatic dependent launch: the kernel may start while
// the stream's previous one drains, so nothing before this call may touch global memory.
// It also lets the next such kernel start early. Before Hopper it does nothing.
func (b *Builder) WaitForPriorGrids() {
	b.WaitForPriorGridsOnly()
	b.LaunchDependents()
}

// WaitForPriorGridsOnly is WaitForPriorGrids for a kernel that calls LaunchDependents later.
func (b *Builder) WaitForPriorGridsOnly() {
	if b.Arch.Has(DependentLaunch) {
		b.DependentLaunch = true
		b.Emit("griddepcontrol.wait")
	}
}

// LaunchDependents lets the stream's next kernel start, once every block has called it or ended.
func (b *Builder) LaunchDependents() {
	if b.Arch.Has(DependentLaunch) {
		b.Emit("griddepcontrol.launch_dependents")
	}
}
