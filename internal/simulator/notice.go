package simulator

import (
	"slices"

	"github.com/mooncake-go/mooncake/internal/fault"
	"github.com/mooncake-go/mooncake/internal/membership"
	"github.com/mooncake-go/mooncake/internal/roster"
)

// notice offers a seat's window to another seat, or without one, says that the seat has ended.
// It is read once the log is known as far as its sender knew it.
type notice struct {
	from, to roster.Seat
	window   []byte
	index    uint64
}

func (r *rank) notify(to membership.Member, n notice) {
	if n.index = r.process.machine.Index(); to != r.process.Member {
		r.send(r.process, letter{Envelope: membership.Envelope{To: to}, notice: &n})
	}
}

// welcome offers this rank's window to a new seat, or if that is its own, to all.
func (r *rank) welcome(joiner roster.Seat) {
	for _, seat := range r.roster.Latest() {
		if r.roster.Active(seat.Rank) && (seat == joiner || joiner == r.seat) {
			r.notify(seat.Member, notice{from: identity(r.seat), to: seat, window: r.window[:]})
		}
	}
}

// resign ends the seat, or the wait for one, and tells those who may count on it.
func (r *rank) resign() {
	r.log("%v resigns", r.process)
	for _, other := range r.processes {
		if r.candidate || r.seated && r.roster.Seats[other.Rank].Member == other.Member {
			r.notify(other.Member, notice{from: r.seat})
		}
	}
	r.unseat(fault.ErrClosed)
}

func (r *rank) deliver() {
	r.inbox = slices.DeleteFunc(r.inbox, func(n notice) bool {
		switch {
		case n.index > r.process.machine.Index():
			return false
		case n.window == nil:
			r.follow(func() { r.roster.Left(n.from.Member, n.from.Team, "it left") })
		case !r.seated || n.to != r.seat:
			r.notify(n.from.Member, notice{from: n.to})
		case r.offers[n.from] == nil:
			r.offers[n.from] = n.window
			r.tell()
		}
		return true
	})
}
