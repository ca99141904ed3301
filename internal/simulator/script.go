package simulator

import (
	"slices"

	"github.com/mooncake-go/mooncake/internal/collective"
	"github.com/mooncake-go/mooncake/internal/reduce"
	"github.com/mooncake-go/mooncake/tensor"
)

// unwritten fills outputs before a call.
const unwritten = -1

// shape is a call as one rank makes it.
type shape struct {
	kind    collective.Kind
	op      reduce.Op
	root    int
	length  int
	inPlace bool
	// skew makes the lengths of parts differ by multiples of it.
	skew int
	salt uint64
}

// line is a call of the script, which the rank odd makes differently.
type line struct {
	shape
	odd       int
	deviation shape
}

func (t *team) newLine() line {
	step := t.stepBytes / 8
	s := shape{
		kind: pick(t.world, collective.AllReduce, collective.Barrier+collective.Kind(t.IntN(int(collective.AllToAll)))),
		op:   pick(t.world, reduce.Sum, reduce.Sum, reduce.Avg, reduce.PremulSum), root: t.IntN(t.record.founders),
		length: pick(t.world, t.IntN(6), t.IntN(step/8), t.IntN(step), step/2*t.IntN(5), t.IntN(4*step)), inPlace: !t.oneIn(3), salt: t.Uint64(),
	}
	if s.splitsInput() {
		s.length /= 4
	}
	if (s.splitsInput() || s.splitsOutput()) && t.oneIn(3) {
		s.inPlace, s.skew = false, t.IntN(step/8)
	}
	l := line{shape: s, odd: -1, deviation: s}
	if t.oneIn(10) {
		switch l.odd = t.IntN(t.capacity); {
		case s.kind == collective.Barrier || t.oneIn(3):
			l.deviation.kind = collective.Refused
		case t.oneIn(2):
			l.deviation.kind = collective.Barrier
		default:
			l.deviation.length++
		}
	}
	return l
}

func (s shape) is(kinds ...collective.Kind) bool { return slices.Contains(kinds, s.kind) }

func (s shape) splitsInput() bool {
	return s.is(collective.Scatter, collective.ReduceScatter, collective.AllToAll)
}

func (s shape) splitsOutput() bool {
	return s.is(collective.AllGather, collective.Gather, collective.AllToAll)
}

func (s shape) reduces() bool {
	return s.is(collective.AllReduce, collective.Reduce, collective.ReduceScatter)
}

func (s shape) fromRoot() bool { return s.is(collective.Broadcast, collective.Scatter) }

func (s shape) toRoot() bool { return s.is(collective.Reduce, collective.Gather) }

func (s shape) lengthOf(from, to int) int {
	if !s.splitsOutput() {
		from = 0
	}
	if !s.splitsInput() {
		to = 0
	}
	return s.length + s.skew*((from+2*to)%5)
}

// term is an element of what one rank gives another. Each giver has bits of its own, so a sum shows whose terms it has.
func (s shape) term(from, to, at int) float64 {
	if !s.splitsInput() {
		to = 0
	}
	random := (s.salt + uint64(at<<6|from<<3|to)) * 0x9e3779b97f4a7c15
	return float64((1 + random>>60) << (5 * from))
}

// memory is one rank's arguments to a call, by part.
type memory struct {
	shape
	call            collective.Call
	inputs, outputs [][]float64
}

func (l line) prepare(r *rank) *memory {
	m, own := &memory{shape: l.shape}, r.number
	if own == l.odd {
		m.shape = l.deviation
	}
	if m.kind == collective.Refused {
		m.call = collective.Refusal(own, "its arguments were wrong")
		return m
	}
	if m.kind == collective.Barrier {
		m.call.Kind = m.kind
		return m.checked(r)
	}
	parts := func(split bool, part func(other int) []float64) (all [][]float64) {
		if !split {
			return [][]float64{part(own)}
		}
		for other := range r.capacity {
			all = append(all, part(other))
		}
		return all
	}
	m.inputs = parts(m.splitsInput(), func(to int) []float64 { return m.given(own, to) })
	m.outputs = parts(m.splitsOutput(), func(from int) []float64 {
		if m.inPlace && m.splitsInput() {
			return m.inputs[from]
		} else if m.inPlace && from == own {
			return m.inputs[0]
		}
		return slices.Repeat([]float64{unwritten}, m.lengthOf(from, own))
	})
	m.call = collective.Call{
		Kind: m.kind, Root: m.root, Reduction: collective.Reduction{Op: m.op, Factor: 2},
		Input: tensor.Of(m.inputs[0]), Output: tensor.Of(m.outputs[0]), Inputs: partsOf(m.inputs), Outputs: partsOf(m.outputs),
	}
	return m.checked(r)
}

func (m *memory) checked(r *rank) *memory {
	if err := m.call.Check(collective.Place{Rank: r.number, Size: r.capacity, Capacity: r.capacity, Device: tensor.Host}); err != nil {
		r.fail("the script has a bad call: %v", err)
	}
	return m
}

func (s shape) given(from, to int) []float64 {
	part := make([]float64, s.lengthOf(from, to))
	for at := range part {
		part[at] = s.term(from, to, at)
	}
	return part
}

func partsOf(all [][]float64) (parts collective.Parts) {
	for _, part := range all {
		parts.List = append(parts.List, tensor.Of(part))
	}
	return parts
}
