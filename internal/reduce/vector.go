package reduce

import "golang.org/x/sys/cpu"

//go:generate go run -C gen . -pkg reduce -out ../loops_amd64.s -stubs ../loops_amd64.go -dispatch ../dispatch_amd64.go

// blockBytes is how much of each input the vector loops take at a time. What is left after the
// last whole block goes to the plain loops.
const blockBytes = 64

var (
	// The loops also use F16C, which every CPU with these two has.
	hasAVX2   = cpu.X86.HasAVX2 && cpu.X86.HasFMA
	hasAVX512 = hasAVX2 && cpu.X86.HasAVX512F && cpu.X86.HasAVX512BW && cpu.X86.HasAVX512DQ
)
