package shm

// Copy is copy for memory that does not overlap and that another core reads or has written.
func Copy(dst, src []byte) int { return copy(dst, src) }
