package shm

import "golang.org/x/sys/cpu"

// Copy is copy for memory that does not overlap and that another core reads or has written.
// The string instruction takes whole cache lines without first fetching them, which between cores
// that share no cache is three times as fast as the vector loop that Go uses on AMD processors.
func Copy(dst, src []byte) int {
	const worthItsSetup = 2048
	size := min(len(dst), len(src))
	if size < worthItsSetup || !cpu.X86.HasERMS {
		return copy(dst, src)
	}
	copyString(&dst[0], &src[0], size)
	return size
}

//go:noescape
func copyString(dst, src *byte, size int)
