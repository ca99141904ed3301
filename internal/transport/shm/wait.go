package shm

import (
	"context"
	"errors"
	"time"

	"github.com/mooncake-go/mooncake/internal/fault"
	"github.com/mooncake-go/mooncake/internal/memfd"
	"github.com/mooncake-go/mooncake/internal/task"
)

// AnyRank is whom a waiter names when any peer's signal may end its wait.
const AnyRank = -1

const (
	// spins covers a peer that is running and about to signal.
	spins = 64
	// yieldFor covers a peer that needs this core, and costs little more than spinning otherwise.
	yieldFor = 300 * time.Microsecond
	// crowdedSpinFor stands in for that when yields are slow, and is about what a wake-up costs.
	crowdedSpinFor = 10 * time.Microsecond
)

// Backoff is the state of one wait: it spins, then yields, then sleeps. The zero value is new.
type Backoff struct {
	polls int
	began time.Duration
	armed bool
}

// Pause lets a little time pass before the caller looks again for a signal from peer. It reports
// whether the wait has grown long, so that the caller should now look for reasons to give up.
func (w *Window) Pause(b *Backoff, peer int) (long bool) {
	b.polls++
	if b.polls <= spins {
		relax()
		return false
	}
	at := now()
	if b.began == 0 {
		b.began = at
	}
	switch waited := at - b.began; {
	case b.armed || waited >= yieldFor:
	case !crowded(at):
		yield(at)
		return false
	case waited < crowdedSpinFor:
		relax()
		return false
	}
	bell, wanted := w.bell, doorbellFor(peer)
	// Between setting the doorbell and sleeping on it, the caller looks once more.
	if b.armed && bell.Load() == wanted {
		memfd.Sleep(bell, wanted, task.Nap(b.Waited()))
		b.armed = false
		return true
	}
	bell.Store(wanted)
	b.armed = true
	return true
}

// Slept reports whether the last long pause was a sleep, after which it is time to ask a context.
func (b *Backoff) Slept() bool { return !b.armed }

// Waited returns about how long the wait has lasted.
func (b *Backoff) Waited() time.Duration { return now() - b.began }

// Await returns once the flag at offset has reached value in the window of each of peers, or with
// the reason why it will not. One goroutine at a time may await on a window.
func (w *Window) Await(ctx context.Context, peers []int, offset int, value uint64, timeout func() time.Duration) error {
	var backoff Backoff
	for i, peer := range peers {
		for flag := w.Flag(peer, offset); flag.Load() < value; {
			if !w.Pause(&backoff, peer) || flag.Load() >= value {
				continue
			}
			if err := w.hopeless(ctx, peers[i:], offset, value, &backoff, task.Timeout(ctx, timeout())); err != nil {
				return err
			}
		}
	}
	return nil
}

func (w *Window) hopeless(ctx context.Context, peers []int, offset int, value uint64, b *Backoff, timeout time.Duration) error {
	if err := w.team.Err(); err != nil {
		return err
	}
	if err := w.losses(peers, offset, value); err != nil {
		return err
	}
	if b.Waited() > timeout {
		var late []int
		for _, peer := range peers {
			if w.Flag(peer, offset).Load() < value {
				late = append(late, peer)
			}
		}
		if late != nil {
			return &fault.TimeoutError{Ranks: late, After: timeout}
		}
	}
	if !b.Slept() {
		return nil
	}
	return ctx.Err()
}

// losses returns one error for all of peers that left without signalling.
func (w *Window) losses(peers []int, offset int, value uint64) error {
	var all *fault.LostError
	for _, peer := range peers {
		err := w.team.Absent(peer)
		if err == nil || w.Flag(peer, offset).Load() >= value {
			continue
		}
		lost, ok := errors.AsType[*fault.LostError](err)
		if !ok {
			return err
		}
		all = lost.With(all)
	}
	if all == nil {
		return nil
	}
	return all
}
