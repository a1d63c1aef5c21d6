package opgraph

import "github.com/tenslet/tenslet/internal/ir"

// Tiles is a layout that strides cannot express. Splitting the axes of Plain gives
// the shape of Memory, whose strides say where the elements lie.
type Tiles struct{ Plain, Memory ir.Desc }

// Untile makes the operations of g, which take one of the caller's buffers to be laid out as Plain,
// work on a temporary instead. Copies before and after them join that to the buffer.
func (t Tiles) Untile(g *ir.Graph, buffer ir.Buffer) {
	plain, memory := g.Temp(t.Plain), ir.Tensor{Desc: t.Memory, Buffer: buffer}
	split, _ := plain.Reshape(t.Memory.Shape()...) // splitting needs no copy
	read, written := false, false
	for _, op := range g.Ops {
		writes := false
		for _, o := range ir.Operands(op) {
			if o.Buffer == buffer {
				read, writes = read || o.Read && !written, writes || o.Written
				memory.Unaligned = memory.Unaligned || o.Unaligned
				o.Buffer, o.Unaligned = plain.Buffer, false
			}
		}
		written = written || writes
	}
	if read {
		g.Ops = append([]ir.Op{ir.Copy(split, memory)}, g.Ops...)
	}
	if written {
		g.Add(ir.Copy(memory, split))
	}
}
