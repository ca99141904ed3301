package simulator

import (
	"cmp"
	"testing"
	"time"

	"github.com/mooncake-go/mooncake/internal/membership"
)

// TestCost counts what a change takes. Hops are the longest chain of messages from the event to
// the last rank's applying of it. Heartbeats and a joiner's knocks are not counted.
func TestCost(t *testing.T) {
	size := max(cmp.Or(*ranks, 8), 3)
	last := size - 1
	for _, c := range []struct {
		name              string
		event             func(*world)
		perRank, mostHops int
	}{
		{"a member crashes", func(w *world) { w.crash(w.processes[last]) }, 4, 4},
		{"the leader crashes", func(w *world) { w.crash(w.processes[0]) }, 6, 6},
		{"a member freezes", func(w *world) { w.freeze(w.processes[last]) }, 7, 6},
		{"the leader freezes", func(w *world) { w.freeze(w.processes[0]) }, 7, 6},
		{"a rank joins", func(w *world) { w.join(size) }, 3, 3},
		{"a rank posts a note", func(w *world) { w.processes[last].post("a", nil); w.processes[last].drain() }, 3, 4},
	} {
		err := run(Options{Ranks: size}, func(w *world, size int) {
			w.sameTimeouts(3 * membership.MinFailureTimeout)
			w.found(size)
			w.pass(100 * time.Millisecond)
			c.event(w)
			w.await(w.unsettled)
			t.Logf("%d ranks, %s: %d messages, %d hops", size, c.name, w.record.messages, w.record.hops)
			if len(w.record.log) != 1 || w.record.messages > c.perRank*len(w.processes) || w.record.hops > c.mostHops {
				t.Errorf("%s: want 1 entry, and at most %d messages a rank and %d hops", c.name, c.perRank, c.mostHops)
			}
		})
		if err != nil {
			t.Error(err)
		}
	}
}
