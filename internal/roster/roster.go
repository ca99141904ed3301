package roster

import (
	"maps"
	"slices"

	"github.com/mooncake-go/mooncake/internal/membership"
)

// Roster is the account that one seat keeps. It is not safe for concurrent use.
type Roster struct {
	State
	own     Seat
	cursors [planes]cursor
	mask    *Mask
	// left holds the seats and candidates that have said that they leave, which the log may not say.
	left   map[Seat]string
	polls  map[int]int
	events []Event
}

// Event is a seat's beginning, or with a cause, its end.
type Event struct {
	Absence
	Epoch uint64
	// Evicted says that the seat ended because its member left the job.
	Evicted bool
}

func newRoster(state *State, mask *Mask) *Roster {
	r := &Roster{State: *state, mask: mask, left: map[Seat]string{}, polls: map[int]int{}}
	for plane := range r.cursors {
		r.cursors[plane].view = &View{}
	}
	return r
}

// Found returns the roster of the founder with that rank. seats are ascending, and gone holds the
// causes for those of them whose members have already left the job.
func Found(state *State, seats []Seat, gone map[int]string, rank int, mask *Mask) *Roster {
	r := newRoster(state, mask)
	var members []int
	for _, seat := range seats {
		r.Seats[seat.Rank], members = seat, append(members, seat.Rank)
		mask.show(seat, true)
		if cause, isGone := gone[seat.Rank]; isGone {
			r.Gone[seat.Rank] = Absence{Seat: seat, Cause: cause}
		}
	}
	r.own = r.Seats[rank]
	for plane := range planes {
		r.Members[plane] = members
		r.cursors[plane] = cursor{view: r.view(plane), shown: true}
	}
	return r
}

// Join returns the roster of a candidate if the change activates it, and else nil. The change is
// that of the entry at index, and present says who is in the job there.
func Join(own Seat, change *Change, index uint64, present func(membership.Member) bool, mask *Mask) *Roster {
	if change.State == nil || change.State.Waiting[own.Rank].Seat != own || !slices.Contains(change.Activate, own.Rank) {
		return nil
	}
	r := newRoster(change.State, mask)
	r.own = own
	r.own.Since = index
	r.evict(func(member membership.Member) bool { return !present(member) }, "it left the job", index)
	r.events = nil
	maps.Copy(r.polls, change.Polls)
	for rank, cause := range change.Withdrawn {
		r.left[r.Waiting[rank].Seat] = cause
	}
	r.change(*change, -1, index)
	for plane := range r.cursors {
		r.cursors[plane].ahead[0].Basis = 0
	}
	mask.reset()
	r.Sync()
	for _, seat := range r.cursors[Host].ahead[0].View.Seats {
		// Its peers have not reported the loss of a member that is gone, and neither has this rank.
		if _, isMember := r.cursors[GPU].ahead[0].View.Seat(seat.Rank); isMember {
			mask.set(seat, true)
		}
	}
	return r
}

// Own returns this rank's seat.
func (r *Roster) Own() Seat { return r.own }

// Absence returns why a seat takes no further part, by the log or by its own word.
func (r *Roster) Absence(seat Seat) (cause string, absent bool) {
	if cause, gone := r.gone(seat); gone {
		return cause, true
	}
	cause, absent = r.left[seat]
	return cause, absent
}

func (r *Roster) gone(seat Seat) (cause string, gone bool) {
	if r.Seats[seat.Rank] != seat {
		return "it was replaced", true
	}
	absence, gone := r.Gone[seat.Rank]
	return absence.Cause, gone
}

// Active reports whether a rank has a seat that is not absent.
func (r *Roster) Active(rank int) bool {
	seat, seated := r.Seats[rank]
	_, absent := r.Absence(seat)
	return seated && !absent
}

// Left notes that a member has said that its seat, or its wait for one, has ended.
func (r *Roster) Left(member membership.Member, team uint64, cause string) {
	rank := slices.Index(r.JobRanks, member.Rank)
	for _, seat := range []Seat{r.Seats[rank], r.Waiting[rank].Seat} {
		if seat.Member == member && seat.Team == team {
			r.left[seat] = cause
		}
	}
}

// Evict follows the entry at index, which takes a member out of the job.
func (r *Roster) Evict(member membership.Member, cause string, index uint64) {
	r.evict(func(m membership.Member) bool { return m == member }, cause, index)
}

func (r *Roster) evict(evicted func(membership.Member) bool, cause string, index uint64) {
	for rank := range r.JobRanks {
		if seat, seated := r.Seats[rank]; seated && evicted(seat.Member) && r.end(Absence{Seat: seat, Cause: cause}, index) {
			r.events[len(r.events)-1].Evicted = true
		}
		if candidate, waits := r.Waiting[rank]; waits && evicted(candidate.Seat.Member) {
			r.forgetCandidate(rank)
		}
	}
}

func (r *Roster) end(absence Absence, index uint64) (ended bool) {
	if _, gone := r.gone(absence.Seat); gone {
		return false
	}
	if cause, left := r.left[absence.Seat]; left && !absence.Dismissed {
		absence.Cause = cause
	}
	r.Gone[absence.Seat.Rank], r.Epoch = absence, index
	delete(r.left, absence.Seat)
	r.events = append(r.events, Event{Absence: absence, Epoch: index})
	return true
}

// Apply follows the entry at index, if its note is for this team.
func (r *Roster) Apply(author membership.Member, note Note, index uint64) {
	if note.Ready != nil {
		r.enlist(*note.Ready)
		return
	}
	seat := r.Seats[slices.Index(r.JobRanks, author.Rank)]
	if _, gone := r.gone(seat); gone || seat.Member != author || seat.Team != note.Team {
		return
	}
	for _, absence := range note.Drop {
		r.end(absence, index)
	}
	for _, redo := range note.Redo {
		r.redo(redo, index)
	}
	if note.Change != nil {
		r.change(*note.Change, seat.Rank, index)
	}
	if note.Agree != nil {
		if _, agreed := r.Agreed[note.Agree.Key]; !agreed {
			r.Agreed[note.Agree.Key] = note.Agree.Value
		}
	}
}

func (r *Roster) redo(redo Redo, index uint64) {
	for _, rank := range redo.Lost {
		// This rank may have greeted a founder that the author had given up on.
		r.end(Absence{Seat: r.Seats[rank], Cause: "it came too late for the group's founding"}, index)
	}
	r.Members[redo.Plane] = without(r.Members[redo.Plane], redo.Lost)
	r.Base = baseAfter(max(r.Base, redo.Basis))
	r.cursors[redo.Plane].add(Decision{
		Basis: redo.Basis, Lane: redo.Lane, Done: redo.Done, Late: redo.Late, After: redo.After, View: r.view(redo.Plane),
	})
}

func without(ranks, removed []int) []int {
	return slices.DeleteFunc(slices.Clone(ranks), func(rank int) bool { return slices.Contains(removed, rank) })
}

// view returns a plane's newest view.
func (r *Roster) view(plane Plane) *View {
	v := &View{Base: r.Base, Members: r.Members[plane], Others: without(r.Members[plane], []int{r.own.Rank})}
	for rank := range r.JobRanks {
		seat, seated := r.Seats[rank]
		if _, isMember := slices.BinarySearch(v.Members, rank); isMember {
			v.Seats = append(v.Seats, seat)
		} else if seated {
			v.Vacated = append(v.Vacated, r.Gone[rank])
		}
	}
	return v
}

// Events returns, once, what has happened to the seats.
func (r *Roster) Events() []Event {
	events := r.events
	r.events = nil
	return events
}

// Needed returns the seats that a call may still involve.
func (r *Roster) Needed() map[Seat]bool {
	needed := map[Seat]bool{}
	for rank, seat := range r.Seats {
		if _, gone := r.Gone[rank]; !gone {
			needed[seat] = true
		}
	}
	for _, c := range r.cursors {
		for _, decision := range append(slices.Clip(c.ahead), Decision{View: c.view}) {
			for _, seat := range decision.View.Seats {
				needed[seat] = true
			}
		}
	}
	return needed
}
