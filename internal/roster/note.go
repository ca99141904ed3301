package roster

import (
	"slices"
	"time"
)

// Note is what a team's member puts in the job's log. It has one of the parts after Team.
type Note struct {
	// Team is the author's number for its seat.
	Team   uint64
	Drop   []Absence  `json:",omitempty"`
	Redo   []Redo     `json:",omitempty"`
	Change *Change    `json:",omitempty"`
	Ready  *Candidate `json:",omitempty"`
	Agree  *Agreement `json:",omitempty"`
}

// Redo asks for a Decision, whose view leaves out Lost.
type Redo struct {
	Plane Plane
	Basis uint64
	Lane  int
	Done  uint64
	Lost  []int         `json:",omitempty"`
	Late  []int         `json:",omitempty"`
	After time.Duration `json:",omitempty"`
}

// Change activates and deactivates ranks, from its author's next call on each plane.
type Change struct {
	Activate, Deactivate []int
	Basis                [planes]uint64
	Lost                 [planes][]Absence
	// State and Polls are for the joiners, which have not followed the team.
	State *State      `json:",omitempty"`
	Polls map[int]int `json:",omitempty"`
	// Withdrawn, also for them, says why those of State.Waiting that have given up did so.
	Withdrawn map[int]string `json:",omitempty"`
}

// Candidate is a rank that waits to be activated.
type Candidate struct {
	Seat     Seat
	JobRanks []int
	// ReadyFrom is the poll from which it reads as ready, on every member.
	ReadyFrom int
}

// Agreement gives a key its value, unless it has one.
type Agreement struct {
	Key   string
	Value int
}

// State is the part of a roster that the log alone determines, and that is the same on every member.
type State struct {
	Capacity int
	// KeepLost leaves lost ranks active, and reported by every call, until they are deactivated.
	KeepLost bool
	JobRanks []int
	// Seats holds the newest seat of each rank that has had one, and Gone those that have ended.
	Seats   map[int]Seat
	Gone    map[int]Absence
	Waiting map[int]Candidate
	Agreed  map[string]int
	// Members holds each plane's newest view, and Base the newest base.
	Members [planes][]int
	Base    uint64
	// Epoch is the index of the last entry that changed a seat.
	Epoch uint64
}

// NewState returns the state of a team that has no seats.
func NewState(capacity int, keepLost bool, jobRanks []int) *State {
	return &State{
		Capacity: capacity, KeepLost: keepLost, JobRanks: jobRanks,
		Seats: map[int]Seat{}, Gone: map[int]Absence{}, Waiting: map[int]Candidate{}, Agreed: map[string]int{},
	}
}

// Extends reports whether a joiner that lists jobRanks means this team: one list begins the other.
func (s *State) Extends(jobRanks []int) bool {
	shared := min(len(s.JobRanks), len(jobRanks))
	return slices.Equal(s.JobRanks[:shared], jobRanks[:shared])
}
