package simulator

import (
	"fmt"
	"slices"
	"time"

	"github.com/mooncake-go/mooncake/internal/membership"
)

// misfortune befalls a process, or is done by it.
type misfortune func(*world, *process)

// storm lets faults loose: some at random times, often close together, and some just as a process
// is about to send, so that they fall into the recovery from the others.
func (w *world) storm(count int, gap time.Duration, faults ...misfortune) {
	ambushes, odds := w.IntN(4), 2<<w.IntN(5)
	w.ambush = func(p *process, l letter) {
		if len(w.lurkers) > 0 && l.Message.Verb == membership.Promise && w.oneIn(2) {
			lurker := w.lurkers[0]
			w.lurkers = w.lurkers[1:]
			w.after(w.upTo(w.latency), func() { w.wake(lurker) })
		}
		if ambushes > 0 && w.oneIn(odds) {
			ambushes--
			if victim := pick(w, p, p, w.byID[l.To.ID]); !victim.dead {
				pick(w, faults...)(w, victim)
			}
		}
	}
	for range count {
		w.pass(w.spread(pick(w, gap, 30*w.latency)))
		if living := w.those(func(p *process) bool { return !p.dead && p.machine.Out() == "" }); len(living) > 0 {
			leader := slices.MinFunc(living, func(a, b *process) int { return a.Rank - b.Rank })
			pick(w, faults...)(w, pick(w, leader, pick(w, living...), pick(w, living...)))
		}
	}
	w.pass(w.spread(3 * gap))
	ambushes = 0
}

func (w *world) those(test func(*process) bool) []*process {
	return slices.DeleteFunc(slices.Clone(w.processes), func(p *process) bool { return !test(p) })
}

func crash(w *world, p *process) { w.crash(p) }

// massacre kills about half of the processes within a moment.
func massacre(w *world, _ *process) {
	for _, p := range w.processes {
		if w.oneIn(2) {
			w.after(w.spread(10*w.latency), func() { w.crash(p) })
		}
	}
}

// replace starts a joiner for the rank, or for any, whether or not that is vacant yet.
func replace(w *world, p *process) { w.join(pick(w, p.Rank, w.IntN(w.capacity), w.IntN(w.capacity))) }

func respawn(w *world, p *process) {
	w.crash(p)
	w.after(w.spread(50*w.latency), func() { w.join(p.Rank) })
}

func (w *world) pause(p *process, duration time.Duration) {
	if p.running() {
		w.freeze(p)
		w.after(duration, func() { w.wake(p) })
	}
}

// stumble holds a process up for a few messages' time.
func stumble(w *world, p *process) { w.pause(p, w.upTo(10*w.latency)) }

func doze(w *world, p *process) { w.pause(p, w.upTo(3*p.timeout)) }

func hang(w *world, p *process) {
	if p.running() {
		w.freeze(p)
	}
}

// lurk freezes a process until its successor is at work, so that two may lead at once.
func lurk(w *world, p *process) {
	hang(w, p)
	w.lurkers = append(w.lurkers, p)
}

// split parts the processes into two sides, of which the first has p and often no other.
func split(w *world, p *process) {
	alone := w.oneIn(2)
	side := w.those(func(q *process) bool { return q == p || !alone && w.oneIn(2) })
	w.separate(side, w.those(func(q *process) bool { return !slices.Contains(side, q) }))
}

// fray breaks some links of a process.
func fray(w *world, p *process) {
	w.separate([]*process{p}, w.those(func(q *process) bool { return q != p && w.oneIn(3) }))
}

func (w *world) separate(side, rest []*process) {
	forGood, duration := w.oneIn(3), w.upTo(4*side[0].timeout)
	for _, a := range side {
		for _, b := range rest {
			w.part(a, b, forGood)
			w.after(duration+w.spread(10*time.Millisecond), func() { w.mend(a, b) })
		}
	}
}

// abandon cuts a process off until the others have had time to evict it, and then kills them.
func abandon(w *world, p *process) {
	sleep := w.upTo(3 * p.timeout)
	for range 2 {
		pick(w, hang, hang, split)(w, p)
	}
	if w.oneIn(2) {
		pick(w, w.processes...).evict(p)
	}
	w.after(sleep, func() {
		for _, other := range w.those(func(q *process) bool { return q != p }) {
			w.crash(other)
		}
		w.after(w.spread(pick(w, p.timeout, 10*time.Second)), func() { w.wake(p) })
	})
}

// accuse has a process evict another, which often does the same to it.
func accuse(w *world, p *process) {
	other := pick(w, w.processes...)
	p.evict(other)
	if w.oneIn(2) {
		other.evict(p)
	}
}

func (p *process) evict(other *process) {
	if other == p {
		return
	}
	p.in(p.world.upTo(p.world.latency), func() {
		p.world.log("%v evicts %v", p, other)
		p.machine.Evict(p.world.now, other.Member, "it was late")
		p.drain()
	})
}

// chatter has processes race for a few topics.
func chatter(w *world, _ *process) {
	for range 1 + w.IntN(6) {
		p := pick(w, w.processes...)
		p.in(w.spread(20*w.latency), func() {
			if p.member() {
				p.post(pick(w, "a", "b"), fmt.Append(nil, w.events))
				p.drain()
			}
		})
	}
}

func (w *world) sameTimeouts(timeout time.Duration) {
	w.timeout = func() time.Duration { return timeout }
}

func (w *world) anyTimeouts() {
	w.timeout = func() time.Duration { return membership.MinFailureTimeout * time.Duration(pick(w, 1, 1, 2, 4)) }
	if !w.oneIn(3) {
		w.sameTimeouts(w.timeout())
	}
}
