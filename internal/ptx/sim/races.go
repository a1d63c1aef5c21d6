package sim

const pageBytes = 1 << 10

// writers holds, for each byte of some pages of global memory, the serial number of the last cluster of the launch to store it, or 0.
type writers struct {
	pages  map[uint64]*[pageBytes]int32
	number uint64
	recent *[pageBytes]int32
}

func (s *writers) of(address uint64) *int32 {
	if number := address / pageBytes; s.recent == nil || number != s.number {
		if s.pages[number] == nil {
			s.pages[number] = new([pageBytes]int32)
		}
		s.number, s.recent = number, s.pages[number]
	}
	return &s.recent[address%pageBytes]
}

// storeGlobal copies data to global memory. Clusters run in order here and at once on a GPU, so one
// may change what another has stored only after an atomic or a polling load, which could order the two.
func (w *warp) storeGlobal(memory, data []byte) {
	c, address := w.block.cluster, addressOf(memory)
	for i := range memory {
		last := w.m.writers.of(address + uint64(i))
		if !c.synchronised && *last != 0 && *last != c.serial && memory[i] != data[i] {
			failf("a race: this block and block %d store different values at %#x", int(*last-1)*len(c.blocks), address+uint64(i))
		}
		*last = c.serial
	}
	copy(memory, data)
}
