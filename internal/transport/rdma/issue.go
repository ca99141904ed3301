package rdma

import "github.com/mooncake-go/mooncake/internal/verbs"

// issue sends, in order, as many of the due operations as may go: one chain on each lane.
func (p *Path) issue() {
	o := &p.out
	var used laneSet
	for p.epoch.met && o.issued < min(o.due, o.retired+mostInFlight) {
		op := o.at(o.issued)
		if op.data == nil {
			p.issueSignal(op)
		} else if !p.issuePut(op) {
			break
		}
		used |= op.lanes
		o.issued++
	}
	for index, l := range p.lanes {
		if used.has(index) {
			l.check(l.pair.Post(l.id(forOperations, o.issued)))
		}
	}
	if used.has(tcpLane) {
		p.tell(note{kind: mark, count: o.issued})
	}
}

// issuePut declines a put that could overtake an earlier one to the same extent on another lane.
func (p *Path) issuePut(op *operation) (issued bool) {
	o := &p.out
	t := o.targetOf(op)
	lane, piece := p.route(op, t)
	if lane != t.lane && t.until > o.retired {
		return false
	}
	if lane == tcpLane {
		p.side.Put(op.mirror, int(op.offset), op.data)
	} else {
		p.lanes[lane].pair.Write(piece, t.address+op.offset%extentBytes, t.key)
	}
	t.lane, t.until, op.lanes = lane, o.issued+1, only(lane)
	o.unsignalled |= op.lanes
	p.carried[lane] += len(op.data)
	return true
}

// laneFor gives each extent to one lane, so that it is registered once and its puts keep their order.
func (p *Path) laneFor(op *operation) int {
	if len(p.epoch.up) == 0 {
		return tcpLane
	}
	return p.epoch.up[(op.mirror+op.offset/extentBytes)%uint64(len(p.epoch.up))]
}

// route returns the extent's lane if both ends have registered what the put needs, and else TCP.
func (p *Path) route(op *operation, t *target) (lane int, piece verbs.Piece) {
	switch lane = p.laneFor(op); {
	case lane == tcpLane:
	case !t.wanted:
		t.wanted = true
		p.tell(note{kind: want, lane: uint8(lane), mirror: op.mirror, offset: op.offset - op.offset%extentBytes})
	case !t.granted:
	case len(op.data) <= stagedBytes:
		return lane, p.lanes[lane].stage(p.out.issued, op.data)
	case !op.copied:
		piece, err := p.lanes[lane].sources.find(p.lanes[lane].domain, op.data)
		if err == nil {
			return lane, piece
		}
		p.refused(err)
		t.granted = false
	}
	return tcpLane, piece
}

// issueSignal sends a copy of the signal behind the puts on each lane. A NIC's acknowledgement would not
// do in its place: it does not say that the data has reached memory.
func (p *Path) issueSignal(op *operation) {
	o := &p.out
	if op.lanes = o.unsignalled; op.lanes == 0 {
		op.lanes = only(p.laneFor(op))
	}
	o.unsignalled, o.issuedSignals = 0, o.issuedSignals+1
	n := note{kind: signal, lanes: op.lanes, count: o.issuedSignals, mirror: op.mirror, offset: op.offset, value: op.value}
	body := n.appendTo(p.encoded[:0])
	for index, l := range p.lanes {
		if op.lanes.has(index) {
			l.signals++
			l.pair.Send(l.stage(o.issued, body), l.signals%urgentEvery == 0)
		}
	}
	if op.lanes.has(tcpLane) {
		p.side.Tell(body)
	}
}
