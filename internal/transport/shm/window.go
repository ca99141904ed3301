// Package shm is the transport for host memory on one host.
//
// Each rank has a window that only it writes and that all of its peers map. It puts data there,
// and signals by raising a flag. Flags count up and are never cleared.
package shm

import (
	"context"
	"sync/atomic"

	"github.com/mooncake-go/mooncake/internal/memfd"
	"github.com/mooncake-go/mooncake/internal/node"
)

// LineBytes keeps words that different ranks write apart, also for adjacent-line prefetchers.
const LineBytes = 128

// doorbellBytes precede each window, and keep it page-aligned.
const doorbellBytes = 4096

// Window is one rank's access to the windows of a whole team.
type Window struct {
	team     *node.Team
	segments []memfd.Segment
	memory   [][]byte
	// doorbells are the only words that peers write. One says whom its owner sleeps for.
	doorbells []*atomic.Uint32
	unwatch   func()
}

// Open makes this rank's zeroed window and maps its peers'. Every member calls it with the same
// topic and size. A failure abandons the team.
func Open(ctx context.Context, team *node.Team, topic string, size int) (*Window, error) {
	w := &Window{team: team, segments: make([]memfd.Segment, team.Size()), unwatch: func() {}}
	if err := w.mapAll(ctx, topic, doorbellBytes+size); err != nil {
		w.Close()
		return nil, team.Abandon(err)
	}
	for _, segment := range w.segments {
		w.memory = append(w.memory, segment[doorbellBytes:])
		w.doorbells = append(w.doorbells, memfd.At[atomic.Uint32](segment, 0))
	}
	w.unwatch = team.Watch(w.Interrupt)
	return w, nil
}

func (w *Window) mapAll(ctx context.Context, topic string, size int) error {
	own, file, err := memfd.Create(size)
	if err != nil {
		return err
	}
	w.segments[w.team.Rank()] = own
	w.team.Offer(node.Offer{Topic: topic, File: file})
	_ = file.Close()
	for _, other := range w.team.View().Others {
		offer, err := w.team.Take(ctx, other, topic)
		if err != nil {
			return err
		}
		w.segments[other], err = memfd.Map(offer.File, size)
		_ = offer.File.Close()
		if err != nil {
			return err
		}
	}
	return nil
}

// Of returns a rank's window. Only this rank's own may be written.
func (w *Window) Of(rank int) []byte { return w.memory[rank] }

// Flag returns the flag at an offset in a rank's window.
func (w *Window) Flag(rank, offset int) *atomic.Uint64 {
	return memfd.At[atomic.Uint64](w.memory[rank], offset)
}

// Signal raises this rank's flag at an offset, after all of its earlier writes, and wakes those
// of peers that sleep for it.
func (w *Window) Signal(peers []int, offset int, value uint64) {
	w.Flag(w.team.Rank(), offset).Store(value)
	for _, peer := range peers {
		w.Wake(peer)
	}
}

// Meet is Signal for a rank that will await the same flag of its peers next, and reports whether they
// have raised it already. It looks for their flags while its own is still on its way.
func (w *Window) Meet(peers []int, offset int, value uint64) (met bool) {
	storeRelease(w.Flag(w.team.Rank(), offset), value)
	patience := spins
	for _, peer := range peers {
		for flag := w.Flag(peer, offset); patience > 0 && flag.Load() < value; patience-- {
			relax()
		}
	}
	var fence atomic.Uint32
	fence.Store(1)
	for _, peer := range peers {
		w.Wake(peer)
	}
	return patience > 0
}

// Wake wakes a peer that sleeps for this rank. It follows an atomic store to the window, which
// pairs with the sleeper's store to its doorbell: one of the two sees the other.
func (w *Window) Wake(peer int) {
	bell := w.doorbells[peer]
	if wanted := bell.Load(); wanted == doorbellFor(w.team.Rank()) || wanted == doorbellFor(AnyRank) {
		ring(bell)
	}
}

// Interrupt wakes this rank's own sleepers.
func (w *Window) Interrupt() {
	if bell := w.doorbells[w.team.Rank()]; bell.Load() != 0 {
		ring(bell)
	}
}

func doorbellFor(rank int) uint32 { return uint32(rank - AnyRank + 1) }

func ring(bell *atomic.Uint32) {
	if bell.Swap(0) != 0 {
		memfd.Wake(bell)
	}
}

// Close unmaps the windows, which nothing may be using. Peers keep their own mappings.
func (w *Window) Close() {
	w.unwatch()
	for _, segment := range w.segments {
		segment.Unmap()
	}
}
