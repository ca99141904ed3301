package p2p

import (
	"bytes"
	"slices"

	"github.com/mooncake-go/mooncake/internal/roster"
	"github.com/mooncake-go/mooncake/internal/transport/shm"
)

// channel is the state of all transfers with one seat of a peer. The host's mu guards it.
type channel struct {
	ring
	seat roster.Seat
	peer int
	// reached says that the peer's window is mapped. Nothing is written before.
	reached bool
	// readAsForwarded is the count of read cells that a peer on another host was last told.
	readAsForwarded uint64
	// sends and streams hold, by the sender's number, the sends that are not settled and the
	// receives that have accepted one.
	sends, streams map[uint64]*Request
	// early holds offers that came before their receives.
	early byTag[offer]
	// control waits for room in the ring, ahead of the pieces of accepted sends in bulk.
	control []outgoing
	bulk    []*Request
	// open counts the unfinished requests that name this peer.
	open int
}

type offer struct {
	cellTerms
	payload []byte
	arrival uint64
}

type outgoing struct {
	cellTerms
	payload []byte
	// then is a receive that finishes, with err, once this is written: its rank may exit at once.
	then *Request
	err  error
}

// advance does what can be done without waiting, up to a ring's worth, and reports whether that was anything.
func (h *Host) advance(c *channel) bool {
	if c.theirs == nil && !h.reach(c) {
		return false
	}
	written, read := c.written, c.read
	for range ringCells {
		terms, cell, ok := c.peek()
		if !ok {
			break
		}
		h.handle(c, terms, cell)
		c.consume()
	}
	if len(c.streams) > 0 {
		h.endWithdrawnStreams(c)
	}
	for len(c.control) > 0 && h.write(c, c.control[0].cellTerms, c.control[0].payload) {
		sent := c.control[0]
		if c.control = dropFirst(c.control); sent.then != nil {
			h.finish(sent.then, sent.err)
		}
	}
	for len(c.control) == 0 && len(c.bulk) > 0 && c.written-written < ringCells {
		send := c.bulk[0]
		piece := send.nextPiece()
		if !h.write(c, cellTerms{kind: streamed, send: send.number}, piece) {
			break
		}
		h.window.Wake(c.peer)
		if send.moved += len(piece); send.moved == send.Data.Size() {
			c.bulk = dropFirst(c.bulk)
		}
	}
	if c.written == written && c.read == read {
		return false
	}
	if h.window.Mirrored(c.peer) && c.read-c.readAsForwarded >= ringCells/2 {
		c.readAsForwarded = c.read
		h.window.Forward(c.peer, c.peer*ringBytes+consumedAt)
	}
	h.window.Wake(c.peer)
	return true
}

// write reports false if the ring is full.
func (h *Host) write(c *channel, terms cellTerms, payload []byte) bool {
	at := c.peer*ringBytes + cellAt(c.written)
	if !c.write(terms, payload) {
		return false
	}
	if h.window.Mirrored(c.peer) {
		h.window.Put(c.peer, at+termsAt, payloadAt(len(payload))+len(payload)-termsAt)
		h.window.Forward(c.peer, at)
	}
	return true
}

// forwardLabel follows each change to the label of a peer that has been reached.
func (h *Host) forwardLabel(c *channel) {
	for _, word := range labelWords {
		h.window.Forward(c.peer, c.peer*ringBytes+labelAt+word)
	}
	h.window.Wake(c.peer)
}

func (h *Host) handle(c *channel, terms cellTerms, cell []byte) {
	switch terms.kind {
	case offered:
		h.arrivals++
		o := offer{cellTerms: terms, arrival: h.arrivals}
		if terms.bytes <= payloadBytes {
			o.payload = payloadOf(cell, int(terms.bytes))
		}
		if receive, found := h.posted.take(terms.tag, func(r *Request) bool { return r.takesFrom(c.peer) }); found {
			h.match(c, receive, o)
			return
		}
		o.payload = bytes.Clone(o.payload)
		c.early.add(terms.tag, o)
	case accepted:
		if send := c.sends[terms.send]; send != nil {
			c.bulk = append(c.bulk, send)
		}
	case streamed:
		if receive := c.streams[terms.send]; receive != nil {
			piece := receive.nextPiece()
			if receive.moved += shm.Copy(piece, payloadOf(cell, len(piece))); receive.moved == receive.Data.Size() {
				delete(c.streams, terms.send)
				c.answer(settled, terms.send, receive, nil)
			}
		}
	case settled:
		if send := c.sends[terms.send]; send != nil {
			delete(c.sends, terms.send)
			var err error
			if !send.shape().fits(terms.shape()) {
				err = mismatch(h.team.Rank(), c.peer, send.shape(), terms.shape())
			}
			h.finish(send, err)
		}
	case dropped:
		if send := c.sends[terms.send]; send != nil {
			delete(c.sends, terms.send)
			c.bulk = slices.DeleteFunc(c.bulk, func(r *Request) bool { return r == send })
			h.finish(send, h.givenUpBy(c.peer, terms.bytes))
		}
	}
}

func (h *Host) match(c *channel, receive *Request, o offer) {
	if receive.Peer == AnySource {
		h.anySource--
		c.open++
		receive.Peer = c.peer
	}
	switch l := labelOf(c.theirs); {
	case o.send <= l.withdrawn.Load():
		h.finish(receive, h.givenUpBy(c.peer, l.after.Load()))
	case !receive.shape().fits(o.shape()):
		c.answer(settled, o.send, receive, mismatch(c.peer, h.team.Rank(), o.shape(), receive.shape()))
	case o.bytes <= payloadBytes:
		shm.Copy(receive.Data.Bytes(), o.payload)
		c.answer(settled, o.send, receive, nil)
	default:
		c.streams[o.send] = receive
		c.answer(accepted, o.send, receive, nil)
	}
}

func (c *channel) answer(kind cellKind, send uint64, receive *Request, err error) {
	s := receive.shape()
	cell := outgoing{cellTerms: cellTerms{kind: kind, send: send, bytes: s.bytes, dtype: uint8(s.dtype)}}
	if kind == settled {
		cell.then, cell.err = receive, err
	}
	c.control = append(c.control, cell)
}
