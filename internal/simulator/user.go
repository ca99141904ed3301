package simulator

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/mooncake-go/mooncake/internal/fault"
	"github.com/mooncake-go/mooncake/internal/roster"
)

// joinWait is how long a candidate waits to be activated.
const joinWait = 300 * time.Millisecond

// work is a rank's program. It makes the team's calls, joins whenever it is not active, and exits.
func (r *rank) work() {
	for joins := 0; r.call < len(r.script) && !errors.Is(r.err, fault.ErrClosed); {
		if !r.seated {
			if joins++; joins > 2 || !r.stand() {
				break
			}
		}
		if r.rest(); r.changeOdds > 0 && r.seated {
			r.manage()
		}
		if r.call < len(r.script) {
			r.makeCall()
		}
		if r.exitOdds > 0 && r.oneIn(r.exitOdds) {
			break
		}
	}
	r.resign()
	if r.oneIn(2) {
		r.spend(r.spread(20 * r.latency))
		r.crash(r.process)
	}
}

// rest is what the user does between calls, which may take it beyond its peers' timeout.
func (r *rank) rest() {
	switch {
	case r.lateOdds > 0 && r.oneIn(r.lateOdds):
		r.slow[r.number] = true
		r.spend(r.callTimeout * time.Duration(1+r.IntN(2)))
		r.spend(r.spread(r.callTimeout))
	case r.oneIn(3):
		r.spend(r.spread(30 * r.latency))
	}
}

func (r *rank) makeCall() {
	r.finished = false
	m := r.script[r.call].prepare(r)
	r.log("%v begins call %d: %+v", r.process, r.call, m.shape)
	err := r.host.Run(context.Background(), &m.call)
	r.log("%v ends call %d: %v", r.process, r.call, err)
	if _, inactive := errors.AsType[*fault.InactiveError](err); inactive || errors.Is(err, fault.ErrClosed) {
		// A fence is raised only by one that has the reason in its log.
		r.sleepUntil(forever, func() bool { return !r.seated })
		r.checkRemoval(err)
		return
	}
	r.checkOutcome(m, err)
	r.call++
}

// stand waits to be activated, and reports whether it was.
func (r *rank) stand() bool {
	r.spend(r.spread(30 * r.latency))
	r.host.Reset()
	if !r.sleepUntil(joinWait, func() bool { return r.process.member() }) || errors.Is(r.err, fault.ErrClosed) {
		return false
	}
	seat := roster.Seat{Rank: r.number, Member: r.process.Member, Team: r.seat.Team + 1}
	r.seat, r.candidate = seat, true
	for end := r.now + joinWait; r.candidate && r.now < end; {
		if !r.posting() && !r.campaign() {
			break
		}
		if r.step(); r.candidate {
			r.sleep(nap, -1)
		}
	}
	return r.seat.Since > 0
}

// campaign says that this rank waits, or founds the team anew if it has no member. It reports whether
// to go on waiting. A real candidate asks the others for what this one reads in their state.
func (r *rank) campaign() bool {
	var candidates []roster.Seat
	held, unknown := false, false
	for _, other := range r.ranks {
		if p := other.process; !p.dead && r.record.resident(p.Member) {
			held = held || other.seated || p.applied < r.process.applied
			unknown = unknown || other.seated && !other.roster.Knows(r.seat)
			if other.candidate {
				candidates = append(candidates, other.seat)
			}
		}
	}
	switch {
	case unknown:
		r.post(roster.Note{Ready: &roster.Candidate{Seat: r.seat, JobRanks: upTo(max(r.number+1, r.record.founders))}})
	case held:
	case r.oneIn(2):
		return false
	case r.process.applied == uint64(len(r.record.log)):
		r.starts[r.seat.Member], r.changed = r.beginning(), true
		r.post(roster.Founding(roster.NewState(r.capacity, r.keepLost, upTo(r.capacity)), candidates))
	}
	return true
}

// manage may activate the candidates that wait, and may deactivate any rank.
func (r *rank) manage() {
	var activate, deactivate []int
	unready := func(rank int) bool { return !r.roster.Waits(rank) }
	if r.oneIn(4) && r.any(func(other *rank) bool { return !other.seated && !other.done }) && r.callTimeout == forever {
		r.sleepUntil(2*knockPeriod, func() bool { return len(r.roster.Waiting) > 0 })
	}
	if r.oneIn(2) {
		activate = slices.DeleteFunc(upTo(r.capacity), func(rank int) bool { return r.roster.Active(rank) || unready(rank) })
	}
	if r.oneIn(r.changeOdds) {
		deactivate = []int{r.IntN(r.capacity)}
	}
	before, named := r.roster.Latest(), []int(nil)
	replaced := func(rank int) bool {
		seat, seated := r.roster.Seats[rank]
		return seated && !slices.Contains(before, seat)
	}
	for r.sleepUntil(forever, func() bool { return !r.posting() || !r.seated }); r.seated; {
		if activate = slices.DeleteFunc(activate, replaced); slices.ContainsFunc(activate, unready) {
			return
		}
		deactivate = slices.DeleteFunc(deactivate, func(rank int) bool {
			return replaced(rank) || r.roster.Seats[rank].Team == 0 || r.roster.Gone[rank].Dismissed
		})
		if len(activate)+len(deactivate) == 0 {
			break
		}
		named, r.changed = slices.Concat(named, activate, deactivate), true
		for _, rank := range deactivate {
			r.dismissed[rank] = true
		}
		r.starts[r.seat.Member] = progress{r.call + r.timeouts, r.verdicts}
		r.post(r.roster.Propose(activate, deactivate, roster.Rounds{r.host.Rounds()}))
		r.step()
		r.sleepUntil(forever, func() bool { return !r.posting() || !r.seated })
	}
	for _, rank := range named {
		r.roster.Show(rank)
	}
}

func upTo(count int) []int {
	numbers := make([]int, count)
	for i := range numbers {
		numbers[i] = i
	}
	return numbers
}
