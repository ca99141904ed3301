package nvlink

import (
	"fmt"
	"time"

	"github.com/mooncake-go/mooncake/internal/fault"
	"github.com/mooncake-go/mooncake/internal/layout"
)

// tellKernels runs whenever the team changes. Close stops it before giving up the status.
func (w *Window) tellKernels() {
	w.status.TimeoutNanos.Store(uint64(w.team.Timeout()))
	for _, other := range w.team.View().Others {
		if w.team.Absent(other) != nil {
			w.status.Absent[other].Store(1)
		}
	}
	if w.team.Err() != nil {
		w.status.Aborted.Store(1)
	}
}

// Err returns the team's error, after abandoning the team if a kernel has given up a wait.
func (w *Window) Err() error {
	var failure uint32
	after := w.team.Timeout()
	w.mu.Lock()
	if w.status != nil {
		failure = w.status.Failure.Load()
		if limit := time.Duration(w.status.LimitNanos.Load()); limit > 0 {
			after = min(after, limit)
		}
	}
	w.mu.Unlock()
	switch peer := int(failure >> 8); failure & 0xff {
	case layout.FailedLost:
		return w.team.Abandon(w.team.Absent(peer))
	case layout.FailedTimeout:
		return w.team.Abandon(&fault.TimeoutError{Ranks: []int{peer}, After: after})
	case layout.FailedUnjoined:
		return w.team.Abandon(fmt.Errorf("mooncake: a graph holds a send or receive with rank %d, but not the wait for it", peer))
	}
	return w.team.Err()
}

// NextReport returns the words of the oldest report that has not been returned, if there is one.
// When kernels have made more than layout.MaxReports, the oldest are gone.
func (w *Window) NextReport() (words [7]uint64, ok bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.status == nil {
		return words, false
	}
	report := &w.status.Reports[w.reports%layout.MaxReports]
	number := report.Number.Load()
	if number <= w.reports {
		return words, false
	}
	w.reports = number
	return report.Words, true
}
