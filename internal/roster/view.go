// Package roster is one rank's account of who takes part in a team. It follows the job's log, and
// rules on calls that cannot go on, so that all survivors do the same. It does no I/O and reads no clock.
package roster

import (
	"slices"
	"time"

	"github.com/mooncake-go/mooncake/internal/membership"
)

// Plane is a sequence of calls. A team's host calls and GPU calls are counted apart.
type Plane int

// The planes.
const (
	Host Plane = iota
	GPU
	planes
)

// Seat is one incarnation of a rank in a team.
type Seat struct {
	Rank   int
	Member membership.Member
	// Team is that member's own number for the incarnation, or 0 for a founder that never arrived.
	Team uint64
	// Since is the index of the entry that activated it, or 0 for a founder.
	Since uint64
}

// Absence says why a seat takes no further part.
type Absence struct {
	Seat  Seat
	Cause string
	// Dismissed says that a user deactivated it, which is no loss, and Own that its own user did.
	Dismissed, Own bool `json:",omitempty"`
}

// View says who takes part in a plane's calls. It never changes.
type View struct {
	// Base is the count of rounds from which the view's signals go on. It is far above every count of
	// an earlier view, so that no earlier signal is mistaken for one of this attempt.
	Base uint64
	// Seats and Members are ascending by rank, and Others leaves out this rank.
	Seats           []Seat
	Members, Others []int
	// Vacated holds the ranks that have been members and are not.
	Vacated []Absence
}

// Seat returns the seat of a member.
func (v *View) Seat(rank int) (seat Seat, isMember bool) {
	index, isMember := slices.BinarySearch(v.Members, rank)
	if !isMember {
		return seat, false
	}
	return v.Seats[index], true
}

// Span returns one more than the highest member.
func (v *View) Span() int {
	if len(v.Members) == 0 {
		return 0
	}
	return v.Members[len(v.Members)-1] + 1
}

// Whole stands in for a lane where all of a call is meant.
const Whole = -1

// Decision ends an attempt at a call. The call then fails, or goes on under a new view.
type Decision struct {
	// Basis is the count of rounds before the attempt.
	Basis uint64
	Lane  int
	// Done is how much of the call every member holds, and commits under the old view.
	Done uint64
	// Late, if there are any, kept the call waiting for After, and it fails.
	Late  []int
	After time.Duration
	View  *View

	// replacesLost marks an activation or deactivation, which says what losses are still to be reported.
	replacesLost bool
	lost         []Absence
}

// BaseShift spaces the bases so widely that no attempt at a call reaches halfway to the next.
const BaseShift = 34

func baseAfter(count uint64) uint64 { return (count>>BaseShift + 2) << BaseShift }

// cursor is how far this rank's calls on a plane have followed the log.
type cursor struct {
	view *View
	// lost holds the losses that no call has reported.
	lost []Absence
	// ahead holds the decisions that no call has reached, and laneView the newest that a lane has.
	ahead    []Decision
	laneView *View
	// shown says that the user's mask has seen the view.
	shown bool
}

func (c *cursor) adopt(view *View) {
	for _, absence := range view.Vacated {
		if _, wasMember := c.view.Seat(absence.Seat.Rank); wasMember {
			c.lost = append(slices.Clip(c.lost), absence)
		}
	}
	c.view, c.laneView, c.shown = view, nil, false
}

// take adopts the first decision for the whole call that begins after so many rounds. That overrules
// what was decided for its lanes.
func (c *cursor) take(rounds uint64) (Decision, bool) {
	index := c.due(rounds)
	if index < 0 {
		return Decision{}, false
	}
	decision := c.ahead[index]
	c.ahead = slices.Clone(c.ahead[index+1:])
	c.adopt(decision.View)
	if decision.replacesLost {
		c.lost = decision.lost
	}
	return decision, true
}

func (c *cursor) due(rounds uint64) int {
	return slices.IndexFunc(c.ahead, func(d Decision) bool { return d.Lane == Whole && d.Basis <= rounds })
}

// add keeps one decision for any number of activations in a row, so that an idle plane holds no more.
func (c *cursor) add(decision Decision) {
	if last := len(c.ahead) - 1; last >= 0 && decision.replacesLost && c.ahead[last].replacesLost &&
		c.ahead[last].View.Base == decision.Basis {
		decision.Basis, c.ahead = c.ahead[last].Basis, c.ahead[:last]
	}
	c.ahead = append(c.ahead, decision)
}
