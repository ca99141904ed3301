package collective

import (
	"context"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/mooncake-go/mooncake/internal/layout"
	"github.com/mooncake-go/mooncake/internal/memfd"
	"github.com/mooncake-go/mooncake/internal/node"
	"github.com/mooncake-go/mooncake/internal/transport/shm"
)

const (
	// hostSlots: a relayed step is staged before round r and read until signal r+4.
	hostSlots = 5
	// inlineAt is where a tiny payload goes, in the cache line of its flag.
	inlineAt    = 32
	inlineBytes = 64 - inlineAt
	// Two ranks run at once, and do best with steps that stay in their caches. More ranks may have
	// to take turns on a core in every round, and do best with few rounds.
	pairStepBytes = 256 << 10
	teamStepBytes = 512 << 10
	// hostDirectBytes is the most that a rank reads from its peers to save the round of a relay.
	hostDirectBytes = 96 << 10
	maxReasonBytes  = 512
)

// slotHead begins each slot. The payload follows, and then the table of sizes.
type slotHead struct {
	_      atomic.Uint64 // the round's flag
	header layout.Header
}

// Host runs one team's collectives on host memory. One goroutine at a time may use it.
type Host struct {
	team      *node.Team
	window    *shm.Window
	timeout   func() time.Duration
	stepBytes int
	slotBytes int
	// round numbers the next round. Those before it were signalled, and all but owed were awaited.
	round uint64
	owed  bool
	terms [][]byte
}

// OpenHost is called by every member of the team.
func OpenHost(ctx context.Context, team *node.Team) (*Host, error) {
	h := &Host{team: team, timeout: team.Timeout, stepBytes: teamStepBytes, round: 1, terms: make([][]byte, team.Size())}
	if team.Size() <= 2 {
		h.stepBytes = pairStepBytes
	}
	h.slotBytes = roundUp(shm.LineBytes+h.stepBytes+16*team.Size(), shm.LineBytes)
	var err error
	if h.window, err = shm.Open(ctx, team, "collectives", hostSlots*h.slotBytes); err != nil {
		return nil, err
	}
	return h, nil
}

// Close frees the window. No call may be running.
func (h *Host) Close() { h.window.Close() }

func roundUp(size, unit int) int { return (size + unit - 1) / unit * unit }

func (h *Host) slot(round uint64) int { return int(round%hostSlots) * h.slotBytes }

func (h *Host) head(rank int, round uint64) *slotHead {
	return memfd.At[slotHead](h.window.Of(rank), h.slot(round))
}

func (h *Host) sizes(rank int, round uint64, other int) *layout.Sizes {
	return memfd.At[layout.Sizes](h.window.Of(rank), h.slot(round)+shm.LineBytes+h.stepBytes+16*other)
}

func stamp(view *node.View, round uint64) uint64 {
	return uint64(view.Attempt)<<layout.AttemptShift | round
}

func (h *Host) signal(view *node.View) {
	h.window.Signal(view.Others, h.slot(h.round), stamp(view, h.round))
	h.round++
}

// await waits for the peers' signals of the round that this rank signalled last.
// A rank that gives up is out of step for good, and so leaves the team.
func (h *Host) await(ctx context.Context, view *node.View) error {
	if err := h.window.Await(ctx, view.Others, h.slot(h.round-1), stamp(view, h.round-1), h.timeout); err != nil {
		return h.team.Abandon(err)
	}
	return nil
}

// meet is a signal and the wait for it.
func (h *Host) meet(ctx context.Context, view *node.View) error {
	met := h.window.Meet(view.Others, h.slot(h.round), stamp(view, h.round))
	if h.round++; met {
		return nil
	}
	return h.await(ctx, view)
}

func (h *Host) begin(ctx context.Context, view *node.View) error {
	if err := h.team.Begin(); err != nil || !h.owed {
		return err
	}
	h.owed = false
	return h.await(ctx, view)
}

// Refuse takes the place of a call with wrong arguments: it fails the peers' call, with the reason.
// It does not wait for them, unless the call before it was refused too.
func (h *Host) Refuse(ctx context.Context, reason string) {
	view, rank := h.team.View(), h.team.Rank()
	if h.begin(ctx, view) != nil {
		return
	}
	text := h.reason(rank, h.round)
	clear(text)
	copy(text, reason)
	h.head(rank, h.round).header = layout.Header{Signature: uint64(Refused)}
	for range 1 + holdRounds(len(view.Members)) {
		h.signal(view)
	}
	h.owed = true
}

func (h *Host) reason(rank int, round uint64) []byte {
	return h.window.Of(rank)[h.slot(round)+shm.LineBytes:][:maxReasonBytes]
}

// Run runs a call that has passed Check.
func (h *Host) Run(ctx context.Context, c *Call) error {
	view := h.team.View()
	if err := h.begin(ctx, view); err != nil {
		return err
	}
	p := hostPlan{Call: c, host: h, view: view, first: h.round}
	p.shape()
	// A peer may be polling the flag's line, so all that goes into that line is written together.
	header := h.prepareHeader(c, view)
	p.stage(0)
	h.head(c.rank, h.round).header = header
	if err := h.meet(ctx, view); err != nil {
		return err
	}
	lag := holdRounds(len(view.Members))
	longest, mismatch := h.agree(c, view, header)
	if mismatch != nil {
		for range lag {
			if err := h.meet(ctx, view); err != nil {
				return err
			}
		}
		return mismatch
	}
	if p.relayed {
		lag++
		p.relay(0)
	}
	steps := 1
	if longest > p.piece {
		steps = (longest + p.piece - 1) / p.piece
	}
	for round := 1; round < steps+lag; round++ {
		if round < steps {
			p.stage(round)
		}
		h.signal(view)
		// Committing here, a round later than it may be, hides the signal's flight.
		if held := round - lag - 1; held >= 0 {
			p.commit(held)
		}
		if err := h.await(ctx, view); err != nil {
			return err
		}
		if p.relayed && round < steps {
			p.relay(round)
		}
	}
	p.commit(steps - 1)
	return nil
}

func (h *Host) prepareHeader(c *Call, view *node.View) layout.Header {
	if !c.even() {
		for _, other := range view.Members {
			*h.sizes(c.rank, h.round, other) = c.sizes(other)
		}
	}
	return c.header(view.Members)
}

// agree compares the headers of the round just awaited. Every rank reaches the same verdict.
func (h *Host) agree(c *Call, view *node.View, own layout.Header) (longest int, mismatch error) {
	round, first := h.round-1, view.Members[0]
	headerOf := func(rank int) layout.Header {
		if rank == c.rank {
			return own // its line has gone to a peer's cache
		}
		return h.head(rank, round).header
	}
	expected := headerOf(first)
	var balance uint64
	for _, member := range view.Members {
		header := headerOf(member)
		if header.Signature != expected.Signature || (header.Longest != expected.Longest && traitsOf(header.Signature).even()) {
			err := callsDiffer(first, member, expected, header)
			for side, rank := range err.Ranks {
				if Kind(h.head(rank, round).header.Signature) == Refused {
					err.Calls[side] += " (" + unix.ByteSliceToString(h.reason(rank, round)) + ")"
				}
			}
			return 0, err
		}
		longest, balance = max(longest, int(header.Longest)), balance+header.Balance
	}
	if balance == 0 {
		return longest, nil
	}
	for _, from := range view.Members {
		for _, to := range view.Members {
			if given, taken := h.sizes(from, round, to).Given, h.sizes(to, round, from).Taken; given != taken {
				return 0, sizesDiffer(from, to, expected.Signature, given, taken)
			}
		}
	}
	panic("mooncake: the balances of " + c.name + " do not follow from its sizes")
}
