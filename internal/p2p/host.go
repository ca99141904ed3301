package p2p

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/mooncake-go/mooncake/internal/fault"
	"github.com/mooncake-go/mooncake/internal/node"
	"github.com/mooncake-go/mooncake/internal/task"
	"github.com/mooncake-go/mooncake/internal/transport/shm"
)

// backgroundDelay lets a caller that waits at once do the work itself, with no thread to wake.
const backgroundDelay = 100 * time.Microsecond

// Host runs one team's transfers on host memory. It is safe for concurrent use. Whoever waits for
// or tests a request makes progress on all of them; with nobody waiting, a goroutine does.
type Host struct {
	team   *node.Team
	window *shm.Window
	// drivers keeps the window mapped while anything may sleep on it.
	drivers sync.WaitGroup

	mu       sync.Mutex
	channels []*channel
	// posted holds the receives that have met no send, oldest first.
	posted              []*Request
	open, anySource     int
	lastSend, arrivals  uint64
	waiters             int
	background          *time.Timer
	backgroundIsPending bool
}

// Request is a send or receive that was posted. Once it has finished, Peer is a rank.
type Request struct {
	Message
	task.Outcome
	host   *Host
	number uint64
	moved  int
}

func (r *Request) wants(source int, tag int64) bool {
	return int64(r.Tag) == tag && (r.Peer == source || r.Peer == AnySource)
}

func (r *Request) nextPiece() []byte {
	rest := r.Data.Bytes()[r.moved:]
	return rest[:min(len(rest), payloadBytes)]
}

// OpenHost is called by every member of the team.
func OpenHost(ctx context.Context, team *node.Team) (*Host, error) {
	window, err := shm.Open(ctx, team, "transfers", team.Size()*ringBytes)
	if err != nil {
		return nil, err
	}
	h := &Host{team: team, window: window, channels: make([]*channel, team.Size())}
	h.background = time.AfterFunc(time.Hour, h.driveInBackground)
	h.background.Stop()
	return h, nil
}

// Close fails the unfinished requests and frees the window. The team has been abandoned.
func (h *Host) Close() {
	h.mu.Lock()
	h.progress()
	h.background.Stop()
	h.mu.Unlock()
	h.drivers.Wait()
	h.window.Close()
}

func (h *Host) channel(peer int) *channel {
	if h.channels[peer] == nil {
		rank := h.team.Rank()
		h.channels[peer] = &channel{
			peer: peer, sends: map[uint64]*Request{}, streams: map[uint64]*Request{},
			ring: ring{own: h.window.Of(rank)[peer*ringBytes:], theirs: h.window.Of(peer)[rank*ringBytes:]},
		}
	}
	return h.channels[peer]
}

// Post starts a message that has passed CheckPeer. If ctx ends first, the request is cancelled.
func (h *Host) Post(ctx context.Context, m Message) *Request {
	r := &Request{Message: m, host: h}
	h.mu.Lock()
	defer h.mu.Unlock()
	if err := h.team.Err(); err != nil {
		r.Finish(err)
		return r
	}
	if h.open++; m.Peer == AnySource {
		h.anySource++
	} else {
		h.channel(m.Peer).open++
	}
	if m.Sending {
		h.offer(r)
	} else {
		h.seek(r)
	}
	h.progress()
	h.scheduleBackground()
	if ctx.Done() != nil {
		stop := context.AfterFunc(ctx, func() { r.Cancel(ctx.Err()) })
		r.Notify(func(error) { stop() })
	}
	return r
}

func (h *Host) offer(send *Request) {
	c, s := h.channels[send.Peer], send.shape()
	h.lastSend++
	send.number = h.lastSend
	c.sends[send.number] = send
	cell := outgoing{cellTerms: cellTerms{kind: offered, send: send.number, tag: int64(send.Tag), bytes: s.bytes, dtype: uint8(s.dtype)}}
	if s.bytes <= payloadBytes && !send.Refused {
		cell.payload = send.Data.Bytes()
	}
	c.control = append(c.control, cell)
}

// seek matches a receive with the offer that came first, or else posts it.
func (h *Host) seek(receive *Request) {
	var best *channel
	var bestAt int
	for _, c := range h.channels {
		if c == nil || (receive.Peer != c.peer && receive.Peer != AnySource) {
			continue
		}
		at := slices.IndexFunc(c.early, func(o offer) bool { return receive.wants(c.peer, o.tag) })
		if at >= 0 && (best == nil || c.early[at].arrival < best.early[bestAt].arrival) {
			best, bestAt = c, at
		}
	}
	if best == nil {
		h.posted = append(h.posted, receive)
		return
	}
	o := best.early[bestAt]
	best.early = without(best.early, bestAt)
	h.match(best, receive, o)
}

func (h *Host) finish(r *Request, err error) {
	if h.open--; r.Peer == AnySource {
		h.anySource--
	} else {
		h.channels[r.Peer].open--
	}
	r.Finish(err)
	h.window.Interrupt()
}

// progress advances every channel that a request may need, and reports whether anything moved.
func (h *Host) progress() (moved bool) {
	failure := h.team.Err()
	var lastLoss error
	reachable := 0
	for peer, c := range h.channels {
		if (c == nil || c.open == 0) && h.anySource == 0 {
			continue
		}
		c = h.channel(peer)
		// What a peer wrote before it left still counts, so ask first and read after.
		loss := h.team.Absent(peer)
		switch {
		case failure != nil:
			h.fail(c, failure)
		case h.advance(c):
			moved = true
			reachable++
		case loss != nil:
			h.fail(c, loss)
			lastLoss = loss
		case peer != h.team.Rank():
			reachable++
		}
	}
	if failure != nil {
		h.failPosted(AnySource, failure)
	} else if reachable == 0 && lastLoss != nil {
		h.failPosted(AnySource, lastLoss)
	}
	return moved
}

func (h *Host) scheduleBackground() {
	if h.open > 0 && h.waiters == 0 && !h.backgroundIsPending {
		h.backgroundIsPending = true
		h.background.Reset(backgroundDelay)
	}
}

func (h *Host) driveInBackground() {
	h.mu.Lock()
	defer h.mu.Unlock()
	_ = h.drive(func() bool { return h.open == 0 || h.waiters > 0 }, func() error { return nil })
	h.backgroundIsPending = false
}

// drive makes progress until done, or until giveUp fails, which it asks after each sleep and
// now and then while busy. The caller holds mu, which drive lets go of between passes.
func (h *Host) drive(done func() bool, giveUp func() error) (err error) {
	if done() {
		return nil
	}
	h.drivers.Add(1)
	defer h.drivers.Done()
	var backoff shm.Backoff
	for passes := 1; err == nil; passes++ {
		moved := h.progress()
		if done() {
			return nil
		}
		h.mu.Unlock()
		if moved {
			backoff = shm.Backoff{}
		}
		if slept := !moved && h.window.Pause(&backoff, shm.AnyRank) && backoff.Slept(); slept || passes%(1<<14) == 0 {
			err = giveUp()
		}
		h.mu.Lock()
	}
	return err
}

func (r *Request) finished() bool {
	finished, _ := r.Outcome.Test()
	return finished
}

// Test makes what progress it can, and reports whether the request has finished.
func (r *Request) Test() (bool, error) {
	if !r.finished() {
		r.host.mu.Lock()
		r.host.progress()
		r.host.mu.Unlock()
	}
	return r.Outcome.Test()
}

// Wait returns the request's error once it has finished, or that of ctx, which leaves it posted.
// Past the team's timeout it cancels the request.
func (r *Request) Wait(ctx context.Context) error {
	if finished, err := r.Outcome.Test(); finished {
		return err
	}
	h := r.host
	h.mu.Lock()
	h.waiters++
	began := time.Now()
	err := h.drive(r.finished, func() error {
		if timeout := task.Timeout(ctx, h.team.Timeout()); time.Since(began) > timeout {
			r.timeOut(timeout)
		}
		return ctx.Err()
	})
	h.waiters--
	h.scheduleBackground()
	h.mu.Unlock()
	if finished, outcome := r.Outcome.Test(); finished {
		return outcome
	}
	return err
}

func (r *Request) timeOut(after time.Duration) {
	late := &fault.TimeoutError{After: after}
	r.host.mu.Lock()
	if r.Peer != AnySource {
		late.Ranks = []int{r.Peer}
	}
	r.host.mu.Unlock()
	r.Cancel(late)
}

// Cancel ends an unfinished request. A receive that has met no send just goes away. The peer
// already knows of any other request, so cancelling that abandons the team.
func (r *Request) Cancel(reason error) {
	h := r.host
	h.mu.Lock()
	defer h.mu.Unlock()
	if r.finished() {
		return
	}
	if at := slices.Index(h.posted, r); at >= 0 {
		h.posted = without(h.posted, at)
		h.finish(r, reason)
		return
	}
	_ = h.team.Abandon(reason)
	h.progress()
}
