package roster

import (
	"encoding/json"
	"reflect"
	"slices"
	"testing"

	"github.com/mooncake-go/mooncake/internal/membership"
)

// team is the rosters of all ranks, which follow one log in step.
type team struct {
	*testing.T
	rosters map[int]*Roster
	masks   map[int]*Mask
	waiting map[int]Seat
	evicted map[membership.Member]bool
	index   uint64
}

const capacity = 6

func jobRanks(size int) []int { return []int{0, 1, 2, 3, 4, 5, 6}[:size] }

func seatOf(rank int, incarnation uint64) Seat {
	return Seat{Rank: rank, Member: membership.Member{Rank: rank, ID: 100*incarnation + uint64(rank)}, Team: incarnation}
}

func found(t *testing.T, size int, keepLost bool) *team {
	g := &team{T: t, rosters: map[int]*Roster{}, masks: map[int]*Mask{}, waiting: map[int]Seat{}, evicted: map[membership.Member]bool{}}
	var seats []Seat
	for rank := range capacity {
		g.masks[rank] = &Mask{}
		if rank < size {
			seats = append(seats, seatOf(rank, 1))
		}
	}
	for rank := range size {
		g.rosters[rank] = Found(NewState(capacity, keepLost, jobRanks(size)), seats, nil, rank, g.masks[rank])
	}
	return g
}

func (g *team) equal(what string, got, want any) {
	g.Helper()
	if !reflect.DeepEqual(got, want) {
		g.Fatalf("%s: got %+v; want %+v", what, got, want)
	}
}

// log gives every rank its own copy of the note, as the wire does, and checks that their states agree.
func (g *team) log(author membership.Member, note Note) {
	g.Helper()
	g.index++
	body, err := json.Marshal(note)
	g.equal("encoding", err, nil)
	decoded := func() (own Note) {
		g.equal("decoding", json.Unmarshal(body, &own), nil)
		return own
	}
	for _, r := range g.rosters {
		r.Apply(author, decoded(), g.index)
	}
	for rank, seat := range g.waiting {
		if note.Change == nil {
			break
		}
		if r := Join(seat, decoded().Change, g.index, func(m membership.Member) bool { return !g.evicted[m] }, g.masks[rank]); r != nil {
			g.rosters[rank] = r
			delete(g.waiting, rank)
		}
	}
	for _, a := range g.rosters {
		for _, b := range g.rosters {
			g.equal("another rank's state", a.State, b.State)
		}
	}
}

func (g *team) post(rank int, note Note) {
	g.Helper()
	g.log(g.rosters[rank].Own().Member, note)
}

func (g *team) evict(ranks ...int) {
	for _, rank := range ranks {
		member := g.waiting[rank].Member
		if r := g.rosters[rank]; r != nil {
			member = r.Own().Member
		}
		g.index++
		g.evicted[member] = true
		delete(g.rosters, rank)
		delete(g.waiting, rank)
		for _, r := range g.rosters {
			r.Evict(member, "it crashed", g.index)
		}
	}
}

func (g *team) enlist(seat Seat, readyFrom int) {
	g.Helper()
	g.waiting[seat.Rank] = seat
	g.log(seat.Member, Note{Ready: &Candidate{Seat: seat, JobRanks: jobRanks(seat.Rank + 1), ReadyFrom: readyFrom}})
}

// judge expects a ruling, and returns the note that goes with it.
func (g *team) judge(rank int, stall Stall, want Ruling) (note Note, decision Decision) {
	g.Helper()
	ruling, decision := g.rosters[rank].Judge(stall, false, &note)
	g.equal("the ruling", ruling, want)
	return note, decision
}

// lose has a rank ask for the redo of the call after 9 rounds, which lacks data from evicted ranks.
func (g *team) lose(rank int, lost ...int) {
	g.Helper()
	note, _ := g.judge(rank, Stall{Call: 9, Basis: 9, Lane: Whole, Missing: lost, Hopeless: true}, Hold)
	g.post(rank, note)
}

// call runs a host call that stalls nowhere, and returns the ranks that it reports lost.
func (g *team) call(rank int, rounds uint64) (lost []int) {
	r := g.rosters[rank]
	for {
		decision, found := r.Next(Host, rounds)
		if !found {
			return ranksOf(r.Finish(Host))
		}
		rounds = decision.View.Base
	}
}

func ranksOf(absences []Absence) (ranks []int) {
	for _, absence := range absences {
		ranks = append(ranks, absence.Seat.Rank)
	}
	return ranks
}

func (g *team) expectMask(rank int, want ...int) {
	g.Helper()
	g.equal("the mask", slices.DeleteFunc(jobRanks(capacity), func(other int) bool { return !g.masks[rank].Active(other) }), want)
}
