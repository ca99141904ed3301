package collective

import (
	"errors"
	"sync"
	"sync/atomic"

	"github.com/mooncake-go/mooncake/internal/fault"
)

// keptOutcomes is how many failed launches are remembered.
const keptOutcomes = 256

// outcomes holds the errors of launches that lost a rank or timed out.
type outcomes struct {
	// unread counts those at the end of failed that next has not returned.
	unread atomic.Int32

	mu     sync.Mutex
	failed []outcome
}

type outcome struct {
	launch uint64
	err    error
}

func (o *outcomes) add(launch uint64, err error) {
	if err == nil {
		return
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	o.failed = append(o.failed[max(0, len(o.failed)+1-keptOutcomes):], outcome{launch, err})
	o.unread.Store(min(o.unread.Load()+1, keptOutcomes))
}

func (o *outcomes) next() error {
	if o.unread.Load() == 0 {
		return nil
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.unread.Load() == 0 {
		return nil
	}
	return o.failed[len(o.failed)-1-int(o.unread.Add(-1))].err
}

// LostIn returns the ranks that finished launches lost, from after one number up to another, or nil.
func (d *Device) LostIn(after, upTo uint64) (all *fault.LostError) {
	o := &d.outcomes
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, failed := range o.failed {
		if lost, isLoss := errors.AsType[*fault.LostError](failed.err); isLoss && after < failed.launch && failed.launch <= upTo {
			all = lost.With(all)
		}
	}
	return all
}
