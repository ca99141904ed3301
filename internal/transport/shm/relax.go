package shm

// relax tells the processor that the caller is spinning.
func relax()
