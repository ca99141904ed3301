package collective

import "github.com/mooncake-go/mooncake/internal/transport/shm"

// A peer on another host reads a mirror of this rank's window. These put to it what it will read.

func (p *hostPlan) putHeader() {
	h := p.host
	for _, peer := range h.mirrored {
		h.wire.Put(peer, slotAt(p.first)+headerAt, inlineAt-headerAt)
		if p.Kind == Refused {
			h.wire.Put(peer, slotAt(p.first)+shm.LineBytes, maxReasonBytes)
		} else if !p.even() {
			h.wire.Put(peer, slotAt(p.first)+sizesAt, 16*p.view.Span())
		}
	}
}

func (p *hostPlan) putStaged(step int) {
	for _, peer := range p.host.mirrored {
		from, to := 0, len(p.cut(p.given(peer), step))
		if p.splitsInput {
			from = p.indexOf(peer) * p.piece
			to += from
		} else if p.relayed {
			from, to = p.shard(len(p.cut(p.Input, step)), p.indexOf(peer))
		}
		p.host.wire.Put(peer, p.payloadOffset(step)+from, to-from)
	}
}

func (p *hostPlan) putRelayed(step, from, to int) {
	for _, peer := range p.host.mirrored {
		if p.gives(peer) {
			p.host.wire.Put(peer, p.payloadOffset(step)+from, to-from)
		}
	}
}
