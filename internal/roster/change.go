package roster

import (
	"maps"
	"slices"
)

// Rounds holds, for each plane, the count of rounds before this rank's next call.
type Rounds [planes]uint64

// Propose returns the note that activates and deactivates ranks from this rank's next call on.
// The rank begins no call until the note has been applied or dropped, so nobody can finish that one.
func (r *Roster) Propose(activate, deactivate []int, rounds Rounds) Note {
	change := &Change{Activate: activate, Deactivate: deactivate}
	for plane, c := range r.cursors {
		change.Basis[plane] = rounds[plane]
		for {
			decision, found := c.take(change.Basis[plane])
			if !found {
				break
			}
			change.Basis[plane] = decision.View.Base
		}
		change.Lost[plane] = c.lost
	}
	if len(activate) > 0 {
		change.State, change.Polls, change.Withdrawn = &r.State, r.polls, map[int]string{}
		for rank, candidate := range r.Waiting {
			if cause, left := r.left[candidate.Seat]; left {
				change.Withdrawn[rank] = cause
			}
		}
	}
	return Note{Team: r.own.Team, Change: change}
}

// Founding returns the note by which candidates found a team that has no member.
func Founding(state *State, candidates []Seat) Note {
	change := &Change{State: state}
	for _, seat := range candidates {
		state.Waiting[seat.Rank] = Candidate{Seat: seat}
		change.Activate = append(change.Activate, seat.Rank)
	}
	return Note{Change: change}
}

func (r *Roster) change(change Change, author int, index uint64) {
	for _, rank := range change.Deactivate {
		if seat, seated := r.Seats[rank]; seated {
			absence := Absence{Seat: seat, Cause: "it was deactivated", Dismissed: true, Own: rank == author}
			r.end(absence, index)
			r.Gone[rank], r.Epoch = absence, index
		}
	}
	var activated []int
	for _, rank := range change.Activate {
		if candidate, waits := r.Waiting[rank]; waits {
			r.seat(candidate.Seat, index)
			activated = append(activated, rank)
		}
	}
	changed := slices.Concat(activated, change.Deactivate)
	r.Base = baseAfter(max(r.Base, slices.Max(change.Basis[:])))
	for plane := range planes {
		r.Members[plane] = append(without(r.Members[plane], changed), activated...)
		slices.Sort(r.Members[plane])
		lost := slices.DeleteFunc(slices.Clone(change.Lost[plane]), func(a Absence) bool { return slices.Contains(changed, a.Seat.Rank) })
		r.cursors[plane].add(Decision{Basis: change.Basis[plane], Lane: Whole, View: r.view(plane), replacesLost: true, lost: lost})
	}
}

func (r *Roster) seat(candidate Seat, index uint64) {
	rank, seat := candidate.Rank, candidate
	if old, seated := r.Seats[rank]; seated {
		r.end(Absence{Seat: old, Cause: "it was replaced"}, index)
	}
	seat.Since = index
	if cause, left := r.left[candidate]; left {
		r.left[seat] = cause
	}
	r.forgetCandidate(rank)
	delete(r.Gone, rank)
	delete(r.polls, rank)
	r.Seats[rank], r.Epoch = seat, index
	r.events = append(r.events, Event{Absence: Absence{Seat: seat}, Epoch: index})
}

func (r *Roster) enlist(candidate Candidate) {
	seat := candidate.Seat
	if !r.Extends(candidate.JobRanks) || seat.Rank >= r.Capacity || r.Knows(seat) {
		return
	}
	if len(candidate.JobRanks) > len(r.JobRanks) {
		r.JobRanks = candidate.JobRanks[:min(len(candidate.JobRanks), r.Capacity)]
	}
	candidate.JobRanks = nil
	r.forgetCandidate(seat.Rank)
	r.Waiting[seat.Rank] = candidate
}

func (r *Roster) forgetCandidate(rank int) {
	delete(r.left, r.Waiting[rank].Seat)
	delete(r.Waiting, rank)
}

// Knows reports whether the log has said that a candidate waits, or has given it its seat.
func (r *Roster) Knows(candidate Seat) bool {
	seat := r.Seats[candidate.Rank]
	seat.Since = 0
	return r.Waiting[candidate.Rank].Seat == candidate || seat == candidate
}

// Waits reports whether a rank can be activated.
func (r *Roster) Waits(rank int) bool {
	candidate, waits := r.Waiting[rank]
	_, left := r.left[candidate.Seat]
	return waits && !left
}

// mostPollsBehind is further than ranks that poll in step can be apart. A rank that is further
// behind polls at its own pace, and need not catch up.
const mostPollsBehind = 64

// Poll reports whether a rank is active or ready to be activated. Members that poll in step get the
// same answer in the same step, because the log says from which poll on a candidate is ready.
func (r *Roster) Poll(rank int) bool {
	if r.Active(rank) {
		return true
	}
	r.polls[rank]++
	behind := r.Waiting[rank].ReadyFrom - r.polls[rank]
	return r.Waits(rank) && (behind <= 0 || behind > mostPollsBehind)
}

// Polls returns how often a rank has been polled since it was last active.
func (r *Roster) Polls(rank int) int { return r.polls[rank] }

// Latest returns the newest seat of each rank that has had one, ascending.
func (r *Roster) Latest() []Seat {
	return slices.SortedFunc(maps.Values(r.Seats), func(a, b Seat) int { return a.Rank - b.Rank })
}
