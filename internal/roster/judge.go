package roster

import (
	"fmt"
	"slices"
	"time"
)

// Stall is a wait in a call that has grown long.
type Stall struct {
	Plane Plane
	// Call is the count of rounds before the call's present attempt, and Basis that for the lane's.
	Call, Basis uint64
	// Lane is Whole where the call has no lanes, or they have not begun. Lane 0 leads the others.
	Lane int
	// Missing holds the members whose signals have not come.
	Missing []int
	// Hopeless says that all of them were absent before their signals were looked for.
	Hopeless bool
	// Done is how much of the call this rank holds. Holds says that it holds all.
	Done  uint64
	Holds bool
	// Overdue is the timeout if it has passed, and else 0.
	Overdue time.Duration
	// Irrevocable says that a peer may finish with the signals that this rank has given.
	Irrevocable bool
}

// Ruling is what a stalled call does next.
type Ruling int

// The rulings.
const (
	// Wait: look for the signals again.
	Wait Ruling = iota
	// Hold: do not look, since this rank may have asked for a redo, and ask again after any change.
	Hold
	// Skip: go on as if the signals had come.
	Skip
	// Obey: follow the decision.
	Obey
)

// Judge rules on a stall. posting says that a note of this rank is on its way. Otherwise Judge may
// add to note, which the caller then posts.
//
// A redo is asked for only once every live member has signalled the round. So all of them hold
// what this rank does, and none can commit more.
func (r *Roster) Judge(s Stall, posting bool, note *Note) (Ruling, Decision) {
	c := &r.cursors[s.Plane]
	if s.Call < c.view.Base || (s.Lane > 0 && c.due(s.Call) >= 0) {
		return Hold, Decision{}
	}
	if decision, found := c.decide(s); found {
		return Obey, decision
	}
	if posting {
		return Hold, Decision{}
	}
	var live []int
	var unlogged []Absence
	for _, rank := range s.Missing {
		seat, _ := c.view.Seat(rank)
		cause, absent := r.Absence(seat)
		if _, gone := r.gone(seat); !absent && s.Overdue == 0 {
			// A peer that is only slow must cost no allocation.
			return Wait, Decision{}
		} else if !absent {
			live = append(live, rank)
		} else if !gone {
			unlogged = append(unlogged, Absence{Seat: seat, Cause: cause})
		}
	}
	redo := Redo{Plane: s.Plane, Basis: s.Basis, Lane: s.Lane}
	switch {
	case len(live) > 0 && (s.Irrevocable || len(c.ahead) > 0):
		for _, rank := range live {
			seat, _ := c.view.Seat(rank)
			note.Drop = append(note.Drop, Absence{Seat: seat, Cause: fmt.Sprintf("it stalled in the middle of a call for %s", s.Overdue)})
		}
	case len(live) > 0:
		redo.Late, redo.After = live, s.Overdue
		note.Redo = append(note.Redo, redo)
	case !s.Hopeless || len(s.Missing) == 0:
		return Wait, Decision{}
	case len(unlogged) > 0:
		// A note that they posted before they left must come first, or never.
		note.Drop = append(note.Drop, unlogged...)
	case s.Holds:
		return Skip, Decision{}
	default:
		redo.Done, redo.Lost = s.Done, slices.Clone(s.Missing)
		note.Redo = append(note.Redo, redo)
	}
	note.Team = r.own.Team
	return Hold, Decision{}
}

func (c *cursor) decide(s Stall) (Decision, bool) {
	if decision, found := c.take(s.Call); found || s.Lane == Whole {
		return decision, found
	}
	index := slices.IndexFunc(c.ahead, func(d Decision) bool { return d.Lane == s.Lane && d.Basis == s.Basis })
	if index < 0 {
		return Decision{}, false
	}
	decision := c.ahead[index]
	c.ahead = slices.Delete(c.ahead, index, index+1)
	if c.laneView == nil || c.laneView.Base < decision.View.Base {
		c.laneView = decision.View
	}
	return decision, true
}

// View returns the view that a plane's calls have reached.
func (r *Roster) View(plane Plane) *View { return r.cursors[plane].view }

// Next returns a decision for the call that begins after so many rounds, which must then follow it.
func (r *Roster) Next(plane Plane, rounds uint64) (Decision, bool) {
	return r.cursors[plane].take(rounds)
}

// Decided reports whether there is a decision that the plane's calls have not reached.
func (r *Roster) Decided(plane Plane) bool { return len(r.cursors[plane].ahead) > 0 }

// Calm reports whether Next and Finish have nothing to do.
func (r *Roster) Calm(plane Plane) bool {
	c := &r.cursors[plane]
	return len(c.ahead) == 0 && len(c.lost) == 0 && c.shown && c.laneView == nil
}

// MergeLanes ends a call in which lanes followed decisions of their own, and reports whether any did.
// The next call then begins at the base of a new view, beyond every round that those lanes used.
func (r *Roster) MergeLanes(plane Plane) bool {
	c := &r.cursors[plane]
	if c.laneView == nil {
		return false
	}
	merged := *c.laneView
	merged.Base += 1 << (BaseShift - 1)
	c.adopt(&merged)
	return true
}

// ShowView brings the user's mask up to the view that a plane's calls have reached.
func (r *Roster) ShowView(plane Plane) {
	c := &r.cursors[plane]
	for _, seat := range c.view.Seats {
		r.mask.show(seat, true)
	}
	for _, absence := range c.view.Vacated {
		// A rank may have been activated and lost before any call finished with it.
		r.mask.show(absence.Seat, !absence.Dismissed && (r.KeepLost || r.mask.Manual))
	}
}

// Finish ends a call that ran to its end: it brings the user's mask up to the call's view, and
// returns the losses that the call reports, ascending.
func (r *Roster) Finish(plane Plane) []Absence {
	r.ShowView(plane)
	c := &r.cursors[plane]
	lost := slices.SortedFunc(slices.Values(c.lost), func(a, b Absence) int { return a.Seat.Rank - b.Seat.Rank })
	if c.shown = true; !r.KeepLost {
		c.lost = nil
	}
	return lost
}
