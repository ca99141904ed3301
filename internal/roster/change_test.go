package roster

import "testing"

func (g *team) change(rank int, activate, deactivate []int) {
	g.Helper()
	g.post(rank, g.rosters[rank].Propose(activate, deactivate, Rounds{9, 0}))
}

func TestActivationBeginsAtTheProposersNextCall(t *testing.T) {
	g := found(t, 2, false)
	g.enlist(seatOf(3, 1), 0)
	g.change(1, []int{3}, nil)
	g.call(0, 7)
	g.expectMask(0, 0, 1)
	for _, rank := range []int{0, 1, 3} {
		rounds := map[int]uint64{0: 9, 1: 9, 3: 0}[rank]
		g.equal("the loss", g.call(rank, rounds), []int(nil))
		g.expectMask(rank, 0, 1, 3)
		view := g.rosters[rank].View(Host)
		g.equal("the seats", view.Seats, g.rosters[0].View(Host).Seats)
		g.equal("the base", view.Base, g.rosters[0].View(Host).Base)
		g.equal("the span", view.Span(), 4)
	}
}

func TestRankReplacedWhileIdleIsNotReportedLost(t *testing.T) {
	g := found(t, 3, false)
	g.evict(2)
	g.lose(0, 2)
	g.enlist(seatOf(2, 2), 0)
	g.change(0, []int{2}, nil)
	for rank := range g.rosters {
		g.equal("the loss", g.call(rank, 9), []int(nil))
		g.expectMask(rank, 0, 1, 2)
	}
}

func TestJoinerReportsWhatItsPeersHaveYetTo(t *testing.T) {
	g := found(t, 3, false)
	g.evict(1)
	g.lose(0, 1)
	g.enlist(seatOf(3, 1), 0)
	g.change(0, []int{3}, nil)
	for rank := range g.rosters {
		g.equal("the loss", g.call(rank, 9), []int{1})
		g.expectMask(rank, 0, 2, 3)
	}
}

func TestDeactivationIsNoLoss(t *testing.T) {
	g := found(t, 4, false)
	g.change(2, nil, []int{1, 2})
	g.rosters[0].ShowDepartures()
	g.expectMask(0, 0, 1, 3)
	g.equal("the loss", g.call(0, 9), []int(nil))
	g.expectMask(0, 0, 3)
}

func TestKeptLossIsReportedUntilItIsDeactivated(t *testing.T) {
	g := found(t, 3, true)
	g.evict(2)
	g.lose(0, 2)
	for range 2 {
		g.equal("the loss", g.call(0, 9), []int{2})
		g.expectMask(0, 0, 1, 2)
	}
	base := g.rosters[0].View(Host).Base
	g.post(0, g.rosters[0].Propose(nil, []int{2}, Rounds{base}))
	g.equal("the loss", g.call(0, base), []int(nil))
	g.expectMask(0, 0, 1)
}

func TestKeptLossShowsThoughNoCallHadTheRank(t *testing.T) {
	g := found(t, 2, true)
	g.enlist(seatOf(2, 1), 0)
	g.change(0, []int{2}, nil)
	g.evict(2)
	g.post(0, Note{Team: 1, Redo: []Redo{{Basis: g.rosters[0].Base, Lane: Whole, Lost: []int{2}}}})
	g.equal("the loss", g.call(1, 9), []int{2})
	g.expectMask(1, 0, 1, 2)
}

func TestManualMaskFollowsOnlyAtSync(t *testing.T) {
	g := found(t, 3, false)
	g.masks[0].Manual = true
	g.evict(2)
	g.lose(0, 2)
	g.equal("the loss", g.call(0, 9), []int{2})
	g.rosters[0].ShowLoss(seatOf(2, 1))
	g.expectMask(0, 0, 1, 2)
	g.rosters[0].Sync()
	g.expectMask(0, 0, 1)
}

func TestMaskNeverGoesBack(t *testing.T) {
	g := found(t, 3, false)
	g.evict(2)
	g.rosters[0].ShowLoss(seatOf(2, 1))
	version := g.masks[0].Version
	g.call(0, 7)
	g.expectMask(0, 0, 1)
	g.equal("the version", g.masks[0].Version, version)
}

func TestIdlePlaneKeepsOneDecisionAndNoOldSeats(t *testing.T) {
	g := found(t, 2, false)
	for incarnation := range uint64(5) {
		g.evict(1)
		g.enlist(seatOf(1, incarnation+2), 0)
		g.change(0, []int{1}, nil)
	}
	r := g.rosters[0]
	g.equal("the decisions", len(r.cursors[GPU].ahead), 1)
	g.equal("the needed seats", r.Needed(), map[Seat]bool{seatOf(0, 1): true, seatOf(1, 1): true, r.Latest()[1]: true})
}

func TestCandidateIsReadyFromTheSamePollOnAll(t *testing.T) {
	g := found(t, 2, false)
	g.equal("an active rank", g.rosters[0].Poll(1), true)
	g.equal("an empty slot", g.rosters[0].Poll(2), false)
	g.enlist(seatOf(2, 1), 3)
	for rank, want := range [][]bool{{false, true, true}, {false, false, true}} {
		for _, ready := range want {
			g.equal("the poll", g.rosters[rank].Poll(2), ready)
		}
	}
	g.change(0, []int{2}, nil)
	g.equal("the polls", g.rosters[0].Polls(2), 0)
}

func TestOnlyAFitAndLivingCandidateWaits(t *testing.T) {
	g := found(t, 2, false)
	r := g.rosters[0]
	g.enlist(seatOf(capacity, 1), 0)
	g.equal("beyond the capacity", r.Waits(capacity), false)
	g.log(seatOf(2, 1).Member, Note{Ready: &Candidate{Seat: seatOf(2, 1), JobRanks: []int{1, 0, 2}}})
	g.equal("of another team", r.Waits(2), false)
	g.enlist(seatOf(2, 1), 0)
	g.enlist(seatOf(3, 1), 0)
	g.equal("fit", r.Waits(2) && r.Waits(3) && r.Knows(seatOf(2, 1)), true)
	g.evict(2)
	r.Left(seatOf(3, 1).Member, 1, "it gave up")
	g.equal("gone", r.Waits(2) || r.Waits(3), false)
}

func TestJoinerKnowsWhoHasStoppedWaiting(t *testing.T) {
	g := found(t, 1, false)
	g.enlist(seatOf(1, 1), 0)
	g.enlist(seatOf(2, 1), 0)
	g.rosters[0].Left(seatOf(2, 1).Member, 1, "it gave up")
	g.change(0, []int{1}, nil)
	g.equal("waiting", g.rosters[1].Waits(2), false)
}

func TestFirstValueOfAKeyStands(t *testing.T) {
	g := found(t, 2, false)
	g.post(1, Note{Team: 1, Agree: &Agreement{"key", 4}})
	g.post(0, Note{Team: 1, Agree: &Agreement{"key", 5}})
	g.equal("the value", g.rosters[0].Agreed["key"], 4)
}

func TestCandidatesFoundAnEmptyTeam(t *testing.T) {
	g := found(t, 0, false)
	g.waiting = map[int]Seat{0: seatOf(0, 1), 2: seatOf(2, 1)}
	g.log(seatOf(0, 1).Member, Founding(NewState(capacity, false, jobRanks(3)), []Seat{seatOf(0, 1), seatOf(2, 1)}))
	for _, rank := range []int{0, 2} {
		g.equal("the loss", g.call(rank, 0), []int(nil))
		g.expectMask(rank, 0, 2)
	}
}
