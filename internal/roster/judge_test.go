package roster

import (
	"testing"
	"time"
)

func missing(ranks ...int) Stall {
	return Stall{Call: 7, Basis: 7, Lane: Whole, Missing: ranks, Hopeless: true, Done: 3}
}

func TestLiveRanksAreWaitedFor(t *testing.T) {
	g := found(t, 3, false)
	g.evict(2)
	unsure := missing(2)
	unsure.Hopeless = false
	for _, stall := range []Stall{missing(1), missing(1, 2), unsure} {
		note, _ := g.judge(0, stall, Wait)
		g.equal("the note", note, Note{})
	}
}

func TestWaitingAllocatesNothing(t *testing.T) {
	g, stall := found(t, 3, false), missing(1, 2)
	var note Note
	g.equal("the allocations", testing.AllocsPerRun(10, func() { g.rosters[0].Judge(stall, false, &note) }), 0.0)
}

func TestRedoGivesAllTheSameViewAndLoss(t *testing.T) {
	g := found(t, 3, false)
	g.evict(1)
	note, _ := g.judge(2, missing(1), Hold)
	g.post(2, note)
	for rank, r := range g.rosters {
		g.expectMask(rank, 0, 1, 2)
		_, decision := g.judge(rank, missing(1), Obey)
		g.equal("the members", decision.View.Members, []int{0, 2})
		g.equal("the others", decision.View.Others, []int{2 - rank})
		g.equal("what is done", decision.Done, uint64(3))
		g.equal("the base is far off", decision.View.Base >= 1<<BaseShift, true)
		g.equal("the loss", r.Finish(Host), []Absence{{Seat: seatOf(1, 1), Cause: "it crashed"}})
		g.expectMask(rank, 0, 2)
		g.equal("calm", r.Calm(Host), true)
		g.equal("the other plane", r.View(GPU).Members, []int{0, 1, 2})
	}
}

func TestRankThatHasAskedHoldsNothingMore(t *testing.T) {
	g := found(t, 2, false)
	var note Note
	ruling, _ := g.rosters[0].Judge(missing(1), true, &note)
	g.equal("the ruling", ruling, Hold)
	g.equal("the note", note, Note{})
}

func TestEvictionAloneChangesNoOutcome(t *testing.T) {
	g := found(t, 3, false)
	g.evict(2)
	stall := missing(2)
	stall.Holds = true
	g.judge(0, stall, Skip)
	g.equal("the loss", g.call(0, 7), []int(nil))
	g.expectMask(0, 0, 1, 2)
}

func TestRedoWaitsForItsCall(t *testing.T) {
	g := found(t, 3, false)
	g.evict(2)
	g.lose(1, 2)
	g.judge(0, missing(1), Wait)
	g.equal("the loss of the earlier call", g.call(0, 7), []int(nil))
	g.equal("decided", g.rosters[0].Decided(Host), true)
	g.equal("the loss of its call", g.call(0, 9), []int{2})
}

func TestNoteOfAnEndedOrStrangeSeatIsIgnored(t *testing.T) {
	g := found(t, 3, false)
	g.evict(2)
	note, _ := g.judge(1, missing(2), Hold)
	g.post(1, Note{Team: note.Team + 1, Redo: note.Redo})
	g.log(seatOf(5, 1).Member, note)
	g.evict(1)
	g.log(seatOf(1, 1).Member, note)
	g.equal("decided", g.rosters[0].Decided(Host), false)
}

func TestDepartureIsLoggedBeforeItIsUsed(t *testing.T) {
	g := found(t, 2, false)
	r := g.rosters[0]
	r.Left(seatOf(1, 1).Member, 2, "it closed another group")
	g.equal("active", r.Active(1), true)
	r.Left(seatOf(1, 1).Member, 1, "it closed the group")
	g.equal("active", r.Active(1), false)
	stall := missing(1)
	stall.Holds = true
	note, _ := g.judge(0, stall, Hold)
	g.post(0, note)
	g.equal("the events", r.Events(), []Event{{Absence: Absence{Seat: seatOf(1, 1), Cause: "it closed the group"}, Epoch: 1}})
	g.judge(0, stall, Skip)
}

func TestTimeoutNamesTheLateAndKeepsThem(t *testing.T) {
	g := found(t, 3, false)
	stall := missing(2)
	stall.Overdue = time.Second
	note, _ := g.judge(0, stall, Hold)
	g.post(0, note)
	for _, r := range g.rosters {
		decision, _ := r.Next(Host, 7)
		g.equal("the late", decision.Late, []int{2})
		g.equal("the wait", decision.After, time.Second)
		g.equal("the members", decision.View.Members, []int{0, 1, 2})
	}
}

func TestRankThatStallsWhereOthersMayFinishIsDropped(t *testing.T) {
	g := found(t, 3, false)
	stall := missing(2)
	stall.Overdue, stall.Irrevocable = time.Second, true
	note, _ := g.judge(0, stall, Hold)
	g.post(0, note)
	g.equal("decided", g.rosters[1].Decided(Host), false)
	g.equal("active", g.rosters[1].Active(2), false)
}

func TestLanesFollowTheirOwnDecisionsAndThenMerge(t *testing.T) {
	g := found(t, 3, false)
	g.evict(2)
	lane := func(lane int) Stall {
		return Stall{Plane: GPU, Call: 7, Basis: 7, Lane: lane, Missing: []int{2}, Hopeless: true}
	}
	note, _ := g.judge(0, lane(1), Hold)
	g.post(0, note)
	for rank, r := range g.rosters {
		g.judge(rank, lane(0), Hold)
		_, decision := g.judge(rank, lane(1), Obey)
		g.equal("the view of the call", r.View(GPU).Members, []int{0, 1, 2})
		g.equal("merged", r.MergeLanes(GPU), true)
		g.equal("the next call begins beyond the lane", r.View(GPU).Base > decision.View.Base, true)
		g.equal("the loss", ranksOf(r.Finish(GPU)), []int{2})
		g.equal("merged again", r.MergeLanes(GPU), false)
	}
}

func TestDecisionForTheCallOverrulesItsLanes(t *testing.T) {
	g := found(t, 3, false)
	g.evict(2)
	g.post(0, Note{Team: 1, Redo: []Redo{{Plane: GPU, Basis: 7, Lane: 1, Lost: []int{2}}}})
	g.post(1, Note{Team: 1, Redo: []Redo{{Plane: GPU, Basis: 7, Lane: Whole, Late: []int{0}}}})
	stall := Stall{Plane: GPU, Call: 7, Basis: 7, Lane: 1, Missing: []int{2}, Hopeless: true}
	g.judge(0, stall, Hold)
	stall.Lane = 0
	_, decision := g.judge(0, stall, Obey)
	g.equal("the late", decision.Late, []int{0})
	g.equal("decided", g.rosters[0].Decided(GPU), false)
	stall.Lane = 1
	note, _ := g.judge(0, stall, Hold)
	g.equal("the note of a lane that is behind", note, Note{})
}
