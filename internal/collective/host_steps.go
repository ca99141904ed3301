package collective

import (
	"github.com/mooncake-go/mooncake/internal/node"
	"github.com/mooncake-go/mooncake/internal/reduce"
	"github.com/mooncake-go/mooncake/internal/transport/shm"
	"github.com/mooncake-go/mooncake/tensor"
)

const cacheLineBytes = 64

// hostPlan moves the data of one call. Step s covers bytes [s*piece, (s+1)*piece) of every part,
// and uses the slot of round first+s. A slot holds one piece, or one for each rank if the input is split.
type hostPlan struct {
	*Call
	host      *Host
	view      *node.View
	first     uint64
	piece     int
	payloadAt int
	relayed   bool
}

func (p *hostPlan) shape() {
	p.piece, p.payloadAt = p.host.stepBytes, shm.LineBytes
	p.relayed = p.relays(len(p.view.Members), hostDirectBytes)
	if p.splitsInput {
		p.piece = p.piece / p.size / cacheLineBytes * cacheLineBytes
	} else if p.even() && p.Input.Size() <= inlineBytes {
		p.payloadAt = inlineAt
	}
}

// cut returns the part of a view that a step covers.
func (p *hostPlan) cut(v tensor.View, step int) []byte {
	all := v.Bytes()
	return all[min(len(all), step*p.piece):min(len(all), (step+1)*p.piece)]
}

// staged returns the place in the window of from where a step's piece for to begins.
func (p *hostPlan) staged(from, to, step int) []byte {
	offset := p.host.slot(p.first+uint64(step)) + p.payloadAt
	if p.splitsInput {
		offset += to * p.piece
	}
	return p.host.window.Of(from)[offset:]
}

// shard returns the range of a relayed piece that the member at an index reduces.
func (p *hostPlan) shard(pieceBytes, index int) (from, to int) {
	members := len(p.view.Members)
	each := roundUp((pieceBytes+members-1)/members, cacheLineBytes)
	return min(pieceBytes, index*each), min(pieceBytes, (index+1)*each)
}

func (p *hostPlan) scaled() bool { return p.reduces && p.Reduction.Op == reduce.PremulSum }

// put stages a piece. A rank reads its own term straight from its input, unless that is scaled.
func (p *hostPlan) put(dst, src []byte, own bool) {
	if p.scaled() {
		reduce.Scale(dst[:len(src)], src, p.dtype, p.Reduction.Factor)
	} else if !own {
		shm.Copy(dst, src)
	}
}

func (p *hostPlan) stage(step int) {
	switch {
	case p.splitsInput:
		for _, to := range p.view.Members {
			p.put(p.staged(p.rank, to, step), p.cut(p.given(to), step), to == p.rank)
		}
	case p.relayed:
		dst, src := p.staged(p.rank, 0, step), p.cut(p.Input, step)
		for index, member := range p.view.Members {
			from, to := p.shard(len(src), index)
			p.put(dst[from:], src[from:to], member == p.rank)
		}
	case p.gives(p.Root):
		onlyOwn := len(p.view.Others) == 0 || (p.toRoot && p.rank == p.Root)
		p.put(p.staged(p.rank, 0, step), p.cut(p.Input, step), onlyOwn)
	}
}

// fold reduces the bytes of a step from an offset on, in rank order, so that all ranks get the same bits.
func (p *hostPlan) fold(dst []byte, own tensor.View, step, offset int) {
	terms := p.host.terms[:len(p.view.Members)]
	for index, member := range p.view.Members {
		if member == p.rank && !p.scaled() {
			terms[index] = p.cut(own, step)[offset:]
		} else {
			terms[index] = p.staged(member, p.rank, step)[offset:]
		}
	}
	reduce.Into(dst, terms, p.dtype, p.Reduction.Op)
	clear(terms)
}

// relay reduces this rank's shard into its own slot, where staging left room for it.
func (p *hostPlan) relay(step int) {
	for index, member := range p.view.Members {
		if member == p.rank {
			from, to := p.shard(len(p.cut(p.Input, step)), index)
			p.fold(p.staged(p.rank, 0, step)[from:to], p.Input, step, from)
		}
	}
}

func (p *hostPlan) commit(step int) {
	switch {
	case p.relayed:
		dst := p.cut(p.taken(p.rank), step)
		for index, member := range p.view.Members {
			from, to := p.shard(len(dst), index)
			shm.Copy(dst[from:to], p.staged(member, 0, step)[from:])
		}
	case p.reduces:
		if p.takes(p.rank) {
			p.fold(p.cut(p.Output, step), p.given(p.rank), step, 0)
		}
	default:
		// This rank's own part was not staged, and another's output may lie over it.
		if dst, src := p.taken(p.rank), p.given(p.rank); dst.Address() != src.Address() {
			shm.Copy(p.cut(dst, step), p.cut(src, step))
		}
		for _, other := range p.view.Others {
			shm.Copy(p.cut(p.taken(other), step), p.staged(other, p.rank, step))
		}
	}
}
