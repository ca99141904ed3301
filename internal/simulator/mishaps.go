package simulator

import (
	"slices"
	"time"

	"github.com/mooncake-go/mooncake/internal/roster"
)

// mishap strikes a rank in the middle of a call, on its own thread.
type mishap func(*rank)

// strike often makes the next one come soon, so that it falls into the recovery from this one.
func (r *rank) strike() {
	r.strikes--
	r.odds = pick(r.world, r.odds, 8, 24)
	pick(r.world, r.mishaps...)(r)
}

func befall(m misfortune) mishap { return func(r *rank) { m(r.world, r.process) } }

// suspect has a rank evicted while its thread is held up, often until a peer has asked for a redo.
// Other peers look for its signal only then.
func suspect(r *rank) {
	eager := r.ranks[(slices.Index(r.ranks, r)+1+r.IntN(max(1, len(r.ranks)-1)))%len(r.ranks)]
	eager.process.evict(r.process)
	for _, other := range r.ranks {
		if other != eager && !r.oneIn(4) {
			other.drowsyUntil = r.now + 30*r.latency
		}
	}
	r.held = true
	r.spend(pick(r.world, r.upTo(8*r.latency), 30*r.latency, 30*r.latency))
}

// askedForRedo is the worst moment for a missing signal to come after all, and for the asker to go.
func (r *rank) askedForRedo() {
	for _, other := range r.ranks {
		if other.drowsyUntil = 0; other.held {
			other.resumeIn(r.upTo(r.latency / 2))
		}
	}
	if m := r.askerMishap; m != nil {
		r.askerMishap = nil
		m(r)
	}
}

// dawdle holds up the thread, while the process still beats.
func dawdle(r *rank) {
	r.spend(pick(r.world, r.upTo(20*r.latency), r.upTo(2*min(r.callTimeout, 20*time.Millisecond))))
}

func abort(r *rank) { r.resign() }

func abortProcess(_ *world, p *process) {
	p.in(0, func() {
		if p.rank != nil {
			p.rank.resign()
		}
	})
}

// substitute kills a process, and starts another with its rank.
func (t *team) substitute(w *world, p *process) {
	w.crash(p)
	w.after(w.spread(50*w.latency), func() { t.newRank(w.join(p.Rank)).open(&roster.View{}) })
}

// grow starts a process for the highest rank that has none.
func (t *team) grow(w *world, _ *process) {
	for number := w.capacity - 1; number >= 0; number-- {
		if !t.any(func(r *rank) bool { return r.number == number }) {
			t.newRank(w.join(number)).open(&roster.View{})
			return
		}
	}
}
