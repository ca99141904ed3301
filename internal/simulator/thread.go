package simulator

import (
	"iter"
	"time"
)

// thread is a rank's user, as a coroutine that runs only while the world waits for it.
type thread struct {
	resume func() (struct{}, bool)
	yield  func(struct{}) bool
	stop   func()
	// turn numbers the resumption that is due, to void the earlier ones.
	turn int
	// overdue says that it would have run if its process were not frozen.
	overdue bool
	// asleep says that news of the team wakes it, and so does a signal of the rank awaited.
	asleep  bool
	awaited int
	// held says that it goes on as soon as a peer asks for a redo. A drowsy thread is held when it should wake.
	held        bool
	drowsyUntil time.Duration
	done        bool
}

// stopped is the panic that unwinds a thread at the end of a run.
type stopped struct{}

func (r *rank) start(program func()) {
	r.resume, r.stop = iter.Pull(func(yield func(struct{}) bool) {
		defer func() {
			if p := recover(); p != nil && p != (stopped{}) {
				panic(asViolation(p))
			}
		}()
		r.yield = yield
		program()
		r.done = true
	})
	r.resumeIn(r.upTo(r.pace))
}

func (r *rank) resumeIn(delay time.Duration) {
	r.turn++
	turn := r.turn
	r.overdue = false
	r.after(delay, func() {
		if turn != r.turn {
			return
		}
		if r.overdue = r.process.frozen; r.process.running() {
			r.asleep, r.held = false, false
			r.resume()
		}
	})
}

// spend lets time pass for the thread.
func (r *rank) spend(duration time.Duration) {
	r.resumeIn(duration)
	if !r.yield(struct{}{}) {
		panic(stopped{})
	}
}

// sleep is spend, which news or a signal of the awaited rank may cut short.
func (r *rank) sleep(limit time.Duration, awaited int) {
	r.asleep, r.awaited = true, awaited
	r.spend(limit)
}

func (r *rank) alert() {
	if r.asleep {
		r.asleep, r.held = false, r.now < r.drowsyUntil
		r.resumeIn(max(r.upTo(r.lag), r.drowsyUntil-r.now))
	}
}

// sleepUntil reports whether the condition came true within the limit.
func (r *rank) sleepUntil(limit time.Duration, condition func() bool) bool {
	for end := r.now + limit; !condition(); r.sleep(min(nap, end-r.now), -1) {
		if r.now >= end {
			return false
		}
	}
	return true
}

// step is a point at which others may run, and a fault may strike.
func (r *rank) step() {
	if r.strikes > 0 && r.oneIn(r.odds) {
		r.strike()
	}
	if r.oneIn(2) || !r.process.running() {
		r.spend(r.upTo(r.pace))
	}
}
