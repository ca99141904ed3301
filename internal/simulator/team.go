package simulator

import (
	"fmt"
	"slices"
	"time"

	"github.com/mooncake-go/mooncake/internal/collective"
	"github.com/mooncake-go/mooncake/internal/membership"
	"github.com/mooncake-go/mooncake/internal/roster"
)

// forever outlasts every run, so that a timeout cannot hide a hang.
const forever = time.Hour

// team is a world whose processes make collective calls.
type team struct {
	*world
	ranks  []*rank
	script []line
	fences map[roster.Seat]bool
	ousted map[membership.Member]bool
	// flags holds the offsets that have been signalled.
	flags map[int]bool
	// starts has, for the author of an activation, the call with which its joiners begin.
	starts map[membership.Member]progress

	stepBytes   int
	keepLost    bool
	callTimeout time.Duration
	// Between calls, a user is late, exits or deactivates a rank with these odds, or if 0, never.
	lateOdds, exitOdds, changeOdds int
	// A step of a call is struck by one of the mishaps with these odds, until there have been so many strikes.
	mishaps       []mishap
	odds, strikes int
	// suspicions is how many more ranks become suspects just before they signal.
	suspicions int
	// askerMishap strikes the first rank that asks for a redo.
	askerMishap mishap
	// gentle says that no fault can cost a live rank its seat.
	gentle bool

	slow, dismissed [mostRanks]bool
	changed         bool
}

// mostRanks is how many ranks' terms fit in an element.
const mostRanks = 8

// Commit runs host collectives over the log, in a scenario that the seed chooses, and returns what went wrong.
func Commit(options Options) error {
	return run(options, func(w *world, size int) {
		if options.Ranks == 0 {
			size = pick(w, 1, 2, 2, 2, 3, 3, 3, 3, 4, 4, 4, 5, 6)
		}
		size = min(size, mostRanks)
		w.capacity = min(size+w.IntN(3), mostRanks)
		t := &team{
			world: w, fences: map[roster.Seat]bool{}, ousted: map[membership.Member]bool{}, flags: map[int]bool{},
			starts:    map[membership.Member]progress{},
			stepBytes: 1024, keepLost: w.oneIn(6), callTimeout: forever, odds: 8 << w.IntN(6),
		}
		if w.oneIn(500) {
			t.stepBytes = collective.HostStepBytes
		}
		defer t.close()
		pick(w, turmoil, turmoil, suspicion, suspicion, comingsAndGoings, slowRanks)(t, size)
	})
}

// turmoil promises no survivor, but whoever returns from a call must agree with the others.
func turmoil(t *team, size int) {
	t.anyTimeouts()
	if t.oneIn(2) {
		t.callTimeout, t.lateOdds = pick(t.world, 2*time.Millisecond, 30*time.Millisecond, 300*time.Millisecond), pick(t.world, 0, 10)
	}
	t.exitOdds, t.changeOdds, t.strikes = pick(t.world, 0, 30), pick(t.world, 0, 8, 40), t.IntN(5)
	for range 1 + t.IntN(4) {
		t.mishaps = append(t.mishaps, pick(t.world, suspect, abort, dawdle, befall(crash), befall(t.substitute), befall(doze), befall(hang)))
	}
	t.askerMishap = pick(t.world, nil, pick(t.world, t.mishaps...))
	t.begin(size)
	faults := []misfortune{stumble}
	for range 1 + t.IntN(3) {
		faults = append(faults, pick(t.world, crash, massacre, t.substitute, t.grow, doze, lurk, split, fray, accuse))
	}
	t.storm(t.IntN(4), 100*t.latency, faults...)
	t.end()
}

// suspicion evicts ranks that are about to signal, so that some peers see the signal and others do not.
func suspicion(t *team, size int) {
	t.anyTimeouts()
	t.mishaps, t.strikes = []mishap{abort, dawdle, befall(crash)}, t.IntN(2)
	t.suspicions, t.askerMishap = 1+t.IntN(2), pick(t.world, nil, nil, abort, abort, suspect, befall(crash))
	t.capacity = min(t.capacity+3, mostRanks)
	t.begin(max(size, 3+t.IntN(2)))
	t.storm(0, 100*t.latency, stumble, crash, accuse, abortProcess)
	t.end()
}

// comingsAndGoings has crashes, exits, joins and deactivations only.
func comingsAndGoings(t *team, size int) {
	t.sameTimeouts(membership.DefaultFailureTimeout)
	t.gentle, t.exitOdds, t.changeOdds = true, pick(t.world, 0, 20), pick(t.world, 4, 10, 100)
	t.mishaps, t.strikes = []mishap{befall(crash), befall(t.substitute), dawdle, dawdle}, t.IntN(5)
	t.begin(size)
	t.storm(t.IntN(4), 100*t.latency, t.substitute, t.grow, t.grow, stumble)
	t.end()
}

// slowRanks begin calls late. They are named, and stay.
func slowRanks(t *team, size int) {
	t.sameTimeouts(membership.DefaultFailureTimeout)
	t.gentle, t.callTimeout, t.lateOdds = true, 100*time.Millisecond, 8
	t.begin(size)
	t.end()
}

func (t *team) begin(size int) {
	t.found(size)
	for range 2 + t.IntN(8) {
		t.script = append(t.script, t.newLine())
	}
	start := t.beginning()
	var seats []roster.Seat
	for _, p := range t.processes {
		seats = append(seats, roster.Seat{Rank: p.Rank, Member: p.Member, Team: 1})
	}
	for _, p := range t.processes {
		r := t.newRank(p)
		r.sit(roster.Found(roster.NewState(t.capacity, t.keepLost, upTo(size)), seats, nil, p.Rank, &r.mask))
		r.progress = start
		r.open(r.roster.View(roster.Host))
	}
	for _, r := range t.ranks {
		for _, other := range t.ranks {
			r.offers[other.seat] = other.window[:]
		}
	}
}

func (t *team) beginning() progress { return progress{verdicts: make([]*verdict, len(t.script))} }

func (t *team) newRank(p *process) *rank {
	r := &rank{
		team: t, number: p.Rank, process: p, pace: t.spread(t.latency), lag: pick(t.world, t.latency/10, t.latency/10, 3*t.latency),
		window: spareWindows.Get().(*[collective.HostWindowBytes]byte),
	}
	p.rank, t.ranks = r, append(t.ranks, r)
	return r
}

func (r *rank) open(view *roster.View) {
	r.host = collective.NewHost(&wire{rank: r}, view)
	r.host.SetStepBytes(r.stepBytes)
	r.start(r.work)
}

func (t *team) any(test func(*rank) bool) bool {
	return slices.ContainsFunc(t.ranks, func(r *rank) bool { return r.process.running() && test(r) })
}

// end waits until every user has finished, first without those that are frozen.
func (t *team) end() {
	busy := func() string {
		for _, r := range t.ranks {
			if r.process.running() && !r.done {
				return fmt.Sprintf("%v is at call %d of %d", r.process, r.call, len(t.script))
			}
		}
		return ""
	}
	for t.await(busy); slices.ContainsFunc(t.ranks, func(r *rank) bool { return !r.process.dead && !r.done }); t.await(busy) {
		for _, p := range t.processes {
			t.wake(p)
		}
	}
}

func (t *team) close() {
	for _, r := range t.ranks {
		r.stop()
		for offset := range t.flags {
			flagAt(r.window[:], offset).Store(0)
		}
		spareWindows.Put(r.window)
	}
}
