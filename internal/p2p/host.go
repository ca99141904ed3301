package p2p

import (
	"context"
	"sync"
	"time"

	"github.com/mooncake-go/mooncake/internal/node"
	"github.com/mooncake-go/mooncake/internal/roster"
	"github.com/mooncake-go/mooncake/internal/task"
	"github.com/mooncake-go/mooncake/internal/transport/shm"
)

// Host runs one team's transfers on host memory. It is safe for concurrent use.
type Host struct {
	team   *node.Team
	window *shm.Window

	mu       sync.Mutex
	channels []*channel
	// posted holds the receives that have met no send.
	posted byTag[*Request]
	// open counts unfinished requests, and anySource those of them that name no peer yet.
	open, anySource    int
	lastSend, arrivals uint64
	drivers
}

// Request is a send or receive that was posted. Once it has finished, Peer is a rank.
type Request struct {
	Message
	task.Outcome
	host   *Host
	number uint64
	moved  int
}

func (r *Request) takesFrom(source int) bool { return r.Peer == source || r.Peer == AnySource }

func (r *Request) nextPiece() []byte {
	rest := r.Data.Bytes()[r.moved:]
	return rest[:min(len(rest), payloadBytes)]
}

// OpenHost is called by every member of the team.
func OpenHost(team *node.Team) (*Host, error) {
	window, err := shm.Open(team, "transfers", node.MaxRanks*ringBytes)
	if err != nil {
		return nil, err
	}
	if err := window.Reach(context.Background(), team.View(roster.Host).Seats...); err != nil {
		return nil, err
	}
	h := &Host{team: team, window: window, channels: make([]*channel, team.Seating().Capacity), posted: byTag[*Request]{}}
	h.vacancy = make(chan struct{}, 1)
	h.background = time.AfterFunc(time.Hour, h.driveInBackground)
	h.background.Stop()
	return h, nil
}

// Reset precedes a join.
func (h *Host) Reset() error { return nil }

// Close fails the unfinished requests and frees the window. The team has been abandoned.
func (h *Host) Close() {
	h.mu.Lock()
	h.progress()
	h.background.Stop()
	h.mu.Unlock()
	h.sleepers.Wait()
	h.window.Close()
}

func (h *Host) channel(peer int) *channel {
	if h.channels[peer] == nil {
		rank := h.team.Rank()
		h.channels[peer] = &channel{
			peer: peer, sends: map[uint64]*Request{}, streams: map[uint64]*Request{}, early: byTag[offer]{},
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
	h.findDriver()
	if ctx.Done() != nil && !r.finished() {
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
	cell := outgoing{cellTerms: cellTerms{kind: offered, send: send.number, tag: send.Tag, bytes: s.bytes, dtype: uint8(s.dtype)}}
	if s.bytes <= payloadBytes && !send.Refused {
		cell.payload = send.Data.Bytes()
	}
	c.control = append(c.control, cell)
}

// seek matches a receive with the offer that came first, or else posts it.
func (h *Host) seek(receive *Request) {
	var best *channel
	for _, c := range h.channels {
		if c != nil && receive.takesFrom(c.peer) && len(c.early[receive.Tag]) > 0 &&
			(best == nil || c.early[receive.Tag][0].arrival < best.early[receive.Tag][0].arrival) {
			best = c
		}
	}
	if best == nil {
		h.posted.add(receive.Tag, receive)
		return
	}
	o, _ := best.early.take(receive.Tag, func(offer) bool { return true })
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
		if failure != nil || ((c == nil || c.open == 0) && h.anySource == 0) {
			continue
		}
		c = h.channel(peer)
		// What a peer wrote before it left still counts, so ask first and read after.
		loss := h.team.Absent(peer)
		switch {
		case h.advance(c):
			moved = true
			reachable++
		case loss != nil && c.open > 0:
			// Ranks further down a pipeline are waiting for this one.
			failure = h.team.Abandon(loss)
		case loss != nil:
			lastLoss = loss
		case peer != h.team.Rank():
			reachable++
		}
	}
	if failure == nil && h.anySource > 0 && reachable == 0 && lastLoss != nil {
		failure = h.team.Abandon(lastLoss)
	}
	if failure != nil && h.open > 0 {
		h.failAll(failure)
	}
	return moved
}

func (h *Host) failAll(err error) {
	for _, receives := range h.posted {
		for _, receive := range receives {
			h.finish(receive, err)
		}
	}
	clear(h.posted)
	for _, c := range h.channels {
		if c != nil {
			h.fail(c, err)
		}
	}
}

// Cancel ends an unfinished request. A receive that has met no send just goes away. The peer
// already knows of any other request, so cancelling that abandons the team.
func (r *Request) Cancel(reason error) {
	r.host.mu.Lock()
	defer r.host.mu.Unlock()
	r.cancel(reason)
}

func (r *Request) cancel(reason error) {
	h := r.host
	if r.finished() {
		return
	}
	if _, unmatched := h.posted.take(r.Tag, func(posted *Request) bool { return posted == r }); unmatched {
		h.finish(r, reason)
		return
	}
	h.failAll(h.team.Abandon(reason))
}
