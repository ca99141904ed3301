package membership

import (
	"fmt"
	"slices"
	"testing"
	"time"
)

func TestCrashTakesFewHops(t *testing.T) {
	for victim, want := range map[int]int{3: 3, 0: 5} {
		j := found(t, 4, DefaultFailureTimeout)
		j.crash(victim)
		if hops := j.settle(); hops != want {
			t.Errorf("losing rank %d took %d hops; want %d", victim, hops, want)
		}
		j.expect(fmt.Sprint("evict ", victim), 1, 2)
	}
}

func TestOneOfEightGoesOn(t *testing.T) {
	j := found(t, 8, DefaultFailureTimeout)
	j.crash(0, 1, 2, 3, 4, 6, 7)
	j.expect("evict 0, evict 1, evict 2, evict 3, evict 4, evict 6, evict 7", 5)
}

func TestSuccessorKeepsWhatTheLeaderApplied(t *testing.T) {
	j := found(t, 3, DefaultFailureTimeout)
	j.machines[0].Post(0, "a", []byte("x"))
	j.hop()
	j.hop()
	j.queue = nil
	j.expect("a=x", 0)
	j.crash(0)
	j.expect("a=x, evict 0", 1, 2)
}

func TestFrozenRankIsEvictedAndLearnsIt(t *testing.T) {
	for _, victim := range []int{0, 2} {
		j := found(t, 4, time.Second)
		j.stopped[victim] = true
		j.wait(995 * ms)
		j.expect("", 1, 3)
		j.wait(5 * ms)
		j.expect(fmt.Sprint("evict ", victim), 1, 3)
		j.stopped[victim] = false
		j.expectOut("evicted: it was silent for 1000 ms", victim)
	}
}

func TestTickAsksForTheMomentOfTheTimeout(t *testing.T) {
	j := found(t, 2, time.Second)
	j.stopped[1] = true
	j.wait(990 * ms)
	if next := j.machines[0].Tick(j.now); next != time.Second {
		t.Errorf("the next tick is due at %v", next)
	}
}

func TestShortestTimeoutEvicts(t *testing.T) {
	j := found(t, 4, DefaultFailureTimeout)
	j.machines[3].SetFailureTimeout(0)
	j.stopped[0] = true
	j.wait(110 * ms)
	j.expect("evict 0", 1, 2, 3)
}

func TestFrozenJobEvictsNobody(t *testing.T) {
	j := found(t, 3, MinFailureTimeout)
	j.now += time.Hour
	j.stopped[2] = true
	j.wait(50 * ms)
	j.stopped[2] = false
	j.wait(time.Second)
	j.expect("", 0, 1, 2)
}

func TestOnlyTheHalfWithTheLowestRankGoesOn(t *testing.T) {
	j := found(t, 4, MinFailureTimeout)
	for _, pair := range [][2]int{{0, 1}, {0, 2}, {3, 1}, {3, 2}} {
		j.cut(pair[0], pair[1])
	}
	j.wait(200 * ms)
	j.expect("evict 1, evict 2", 0, 3)
	j.expectOut("no quorum", 1, 2)
}

func TestBrokenLinksEvictWhoHasMostElseTheHigher(t *testing.T) {
	for _, c := range []struct {
		cuts   [][2]int
		victim int
	}{
		{[][2]int{{1, 3}}, 3},
		{[][2]int{{0, 1}}, 1},
		{[][2]int{{1, 2}, {1, 3}}, 1},
		{[][2]int{{0, 2}, {0, 3}}, 0},
	} {
		j := found(t, 5, MinFailureTimeout)
		for _, pair := range c.cuts {
			j.cut(pair[0], pair[1])
		}
		j.wait(time.Second)
		j.expect(fmt.Sprint("evict ", c.victim), slices.Delete([]int{0, 1, 2, 3, 4}, c.victim, c.victim+1)...)
		j.expectOut("evicted", c.victim)
	}
}

func TestSleeperDoesNotOutliveTheJob(t *testing.T) {
	j := found(t, 3, time.Second)
	j.stopped[2] = true
	j.wait(2 * time.Second)
	j.crash(0, 1)
	j.queue, j.stopped[2] = nil, false
	j.notice(2, 0, 1)
	j.wait(200 * ms)
	j.expectOut("no quorum", 2)
}

func TestBriefSleeperReadsItsMessagesBeforeGoingOnAlone(t *testing.T) {
	for _, evict := range []bool{true, false} {
		j := found(t, 2, DefaultFailureTimeout)
		j.stopped[1] = true
		if evict {
			j.machines[0].Evict(0, j.member(1), "late")
		}
		j.wait(200 * ms)
		j.crash(0)
		j.stopped[1] = false
		j.notice(1, 0)
		j.wait(200 * ms)
		if !evict {
			j.expect("evict 0", 1)
		} else if j.expectOut("evicted: late", 1); len(j.logs[1]) > 0 {
			t.Errorf("the evicted rank applied %v", j.logs[1])
		}
	}
}

func TestLeaderConsentsToItsEviction(t *testing.T) {
	j := found(t, 2, DefaultFailureTimeout)
	j.machines[1].Evict(0, j.member(0), "late")
	j.expect("evict 0", 1)
	j.expectOut("evicted: late", 0)
}

func TestEvictDoesNotWaitForAFrozenLeader(t *testing.T) {
	j := found(t, 3, DefaultFailureTimeout)
	j.stopped[0] = true
	j.machines[2].Evict(0, j.member(0), "late")
	j.wait(110 * ms)
	j.expect("evict 0", 1, 2)
	j.stopped[0] = false
	j.expectOut("evicted: late", 0)
}

func TestMutualEvictionLeavesOne(t *testing.T) {
	j := found(t, 2, DefaultFailureTimeout)
	j.machines[1].Evict(0, j.member(0), "late")
	j.machines[0].Evict(0, j.member(1), "late")
	j.expect("evict 1", 0)
	j.expectOut("evicted: late", 1)
}

func TestFirstPostOnATopicWins(t *testing.T) {
	j := found(t, 3, DefaultFailureTimeout)
	j.machines[1].Post(0, "a", []byte("1"))
	j.machines[2].Post(0, "a", []byte("2"))
	j.machines[2].Post(0, "b", []byte("2"))
	j.machines[2].Post(0, "b", []byte("ignored"))
	j.crash(0)
	j.expect("evict 0, a=1, b=2", 1, 2)
	if j.machines[2].Posting("a") || j.machines[2].Posting("b") {
		t.Error("a post is still pending")
	}
}

func TestJoinerStartsAtItsAdmissionAndMayLead(t *testing.T) {
	j := found(t, 3, DefaultFailureTimeout)
	joiner := j.join(0)
	j.knock(joiner, 0, 1, 2)
	j.expect("", 0, joiner)
	j.crash(0)
	j.knock(joiner, 1)
	j.expect("evict 0", 1, 2)
	if view := j.machines[joiner].View(); len(view) > 0 {
		t.Errorf("a joiner without all links has the view %v", view)
	}
	j.knock(joiner, 1, 2)
	j.settle()
	j.machines[2].Post(0, "a", []byte("x"))
	j.expect("admit 0, a=x", joiner)
	want := []Resident{{j.member(joiner), 2}, {j.member(1), 0}, {j.member(2), 0}}
	if view := j.machines[joiner].View(); !slices.Equal(view, want) || j.machines[joiner].Index() != 3 {
		t.Errorf("the joiner has the view %v at %d", view, j.machines[joiner].Index())
	}
	j.machines[1].Evict(0, j.member(joiner), "late")
	j.settle()
	j.knock(joiner, 1, 2)
	j.expect("evict 0, admit 0, a=x, evict 0", 1, 2)
}

func TestMemoryIsBounded(t *testing.T) {
	j := found(t, 2, DefaultFailureTimeout)
	m := j.machines[0]
	for i := range 2 * formerLimit {
		j.machines[1].Post(0, fmt.Sprint(i), nil)
		j.settle()
		m.dismiss(m.track(Member{2, uint64(100 + i)}), "")
		m.Drain()
	}
	m.Crashed(0, Member{2, 99}, "a joiner ended")
	j.wait(guestMemory + time.Second)
	if m.Index() != 2*formerLimit || len(m.held)+len(m.view[1].Posts)+len(m.guests) > 0 || len(m.peers) != 2 || len(m.former) != formerLimit {
		t.Errorf("at index %d it keeps %d entries, %d peers and %d former members", m.Index(), len(m.held), len(m.peers), len(m.former))
	}
}
