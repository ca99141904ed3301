package layout

import "sync/atomic"

// MaxRanks is the capacity of the tables that kernels index by rank.
const MaxRanks = 1024

// MaxReports is how many of a link's reports are kept until the host takes them.
const MaxReports = 16

// Why a kernel gave up a wait.
const (
	FailedLost = iota + 1
	FailedTimeout
	FailedAborted
	// FailedUnjoined: a graph was replayed while its send or receive from the last replay was unfinished.
	FailedUnjoined
)

// Link is how a kernel finds its peers. It is device memory, read anew by every launch, so that a
// captured graph follows changes to it.
type Link struct {
	Status Ptr[Status]
	// Broken is set by the first kernel that gives up a wait, and ends all others.
	Broken uint32
	// Reported counts the reports that kernels have begun to write.
	Reported uint32
	// Attempt is the view's attempt, which every signal carries.
	Attempt uint64
	_       [104]byte
	// Windows holds each rank's window, and null for a rank that takes no part or is not mapped.
	Windows [MaxRanks]Ptr[byte]
}

// Status is pinned host memory, through which the host and waiting kernels talk without any CUDA call.
type Status struct {
	// The host writes these.
	TimeoutNanos atomic.Uint64
	Aborted      atomic.Uint32
	Absent       [MaxRanks]atomic.Uint32

	// Kernels write these. Failure is a reason in its low byte, under the rank that was waited for.
	Failure atomic.Uint32
	// LimitNanos is the failed wait's own limit, or 0 if it had none.
	LimitNanos atomic.Uint64
	Reports    [MaxReports]Report
}

// Report tells the host of a call that failed without breaking the link.
type Report struct {
	// Number counts from 1, and is written last.
	Number atomic.Uint64
	// Words mean what the kernel and its launcher agree on.
	Words [7]uint64
}

// Links is the section that every kernel needs.
var Links = Section{
	Constants: []Constant{
		{"MaxRanks", MaxRanks}, {"MaxReports", MaxReports},
		{"FailedLost", FailedLost}, {"FailedTimeout", FailedTimeout}, {"FailedAborted", FailedAborted},
		{"FailedUnjoined", FailedUnjoined},
	},
	Structs: []any{(*Report)(nil), (*Status)(nil), (*Link)(nil)},
}
