package rank

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/mooncake-go/mooncake/ep"
	"github.com/mooncake-go/mooncake/tensor"
)

const maxTokens, hidden, topK, localExperts = 24, 256, 3, 2

// layer is one rank's part in a dispatch and its combine. Expert e multiplies by e + 1, which is exact here.
type layer struct {
	rank, ranks int
	salt        uint32
	zeroCopy    bool

	x, rows, results, sums array[tensor.BF16]
	ids, ranges            array[int64]
	weights                array[float32]
	// active is empty if losses come as errors.
	active   array[int32]
	received ep.Received
}

func (l *layer) tokens(source int) int { return int(element(l.salt, source, 1, 0)) % (maxTokens + 1) }

// choice returns an expert, or -1.
func (l *layer) choice(source, token, k int) int {
	return int(element(l.salt, source, 2, token*topK+k))%(l.ranks*localExperts+1) - 1
}

func (l *layer) channel(source, token, h int) float32 {
	return float32(element(l.salt, source, 0, token*hidden+h) % 8)
}

func weight(k int) float32 { return 1 / float32(int(1)<<k) }

func (l *layer) prepare(m *memory, masked bool, present Set) {
	m.reset()
	shape, tokens := ep.Shape{MaxTokens: maxTokens, Hidden: hidden, Experts: l.ranks * localExperts}, l.tokens(l.rank)
	l.x, l.sums = allocate[tensor.BF16](m, tokens*hidden), allocate[tensor.BF16](m, tokens*hidden)
	l.rows, l.results = allocate[tensor.BF16](m, shape.Rows()*hidden), allocate[tensor.BF16](m, shape.Rows()*hidden)
	l.ids, l.weights, l.ranges = allocate[int64](m, tokens*topK), allocate[float32](m, tokens*topK), allocate[int64](m, shape.Experts)
	l.received = ep.Received{X: l.rows.view, Counts: allocate[int32](m, localExperts).view, Handle: ep.Handle{
		Shape: shape, Ranges: l.ranges.view, Sources: allocate[int32](m, shape.Rows()).view, Routes: allocate[int64](m, shape.RoutesLen()).view,
	}}
	for i := range l.x.values {
		l.x.values[i] = tensor.ToBF16(l.channel(l.rank, 0, i))
	}
	for i := range l.ids.values {
		l.ids.values[i], l.weights.values[i] = int64(l.choice(l.rank, 0, i)), weight(i%topK)
	}
	if masked {
		l.active = allocate[int32](m, l.ranks)
		clear(l.active.values)
		for _, rank := range present.ranks() {
			l.active.values[rank] = 1
		}
	}
}

// runExperts checks the rows that have come, and returns the ranks whose rows are missing.
func (l *layer) runExperts() (missing Set, _ error) {
	for i, span := range l.ranges.values {
		local, source := i/l.ranks, i%l.ranks
		expert, first, count := l.rank*localExperts+local, local*l.ranks*maxTokens+int(span>>32), int(int32(span))
		var tokens []int
		for token := range l.tokens(source) {
			if slices.Contains([]int{l.choice(source, token, 0), l.choice(source, token, 1), l.choice(source, token, 2)}, expert) {
				tokens = append(tokens, token)
			}
		}
		if count == 0 && tokens != nil {
			missing |= setOf(source)
		} else if count != len(tokens) {
			return 0, fmt.Errorf("expert %d got %d rows from rank %d, not %d", expert, count, source, len(tokens))
		}
		for row, token := range tokens[:count] {
			for h := range hidden {
				at, want := (first+row)*hidden+h, l.channel(source, token, h)
				if got := l.rows.values[at].Float32(); got != want {
					return 0, fmt.Errorf("expert %d got %g in token %d of rank %d, not %g", expert, got, token, source, want)
				}
				l.results.values[at] = tensor.ToBF16(want * float32(expert+1))
			}
		}
	}
	return missing, nil
}

func (l *layer) checkSums(survivors Set) error {
	for token := range l.tokens(l.rank) {
		var factor float32
		for k := range topK {
			if expert := l.choice(l.rank, token, k); expert >= 0 && survivors.has(expert/localExperts) {
				factor += weight(k) * float32(expert+1)
			}
		}
		for h, sum := range l.sums.part(token, hidden).values {
			if want := factor * l.channel(l.rank, token, h); sum != tensor.ToBF16(want) {
				return fmt.Errorf("token %d has the sum %g, not %g", token, sum.Float32(), want)
			}
		}
	}
	return nil
}

func (l *layer) dispatch(ctx context.Context, b *ep.Buffer, m *memory) error {
	return b.Dispatch(ctx, ep.Dispatch{
		Options: ep.Options{Stream: m.stream, Active: l.active.view},
		Tokens:  l.tokens(l.rank), TopK: topK, X: l.x.view, Experts: l.ids.view, Out: l.received,
	})
}

func (l *layer) combine(ctx context.Context, b *ep.Buffer, m *memory) error {
	if l.zeroCopy {
		area, err := b.NextCombineBuffer(ctx, m.stream.Device, l.received.Handle.Shape)
		if err != nil {
			return err
		}
		if err := m.copy(area, l.results.view); err != nil {
			return err
		}
	}
	return b.Combine(ctx, ep.Combine{
		Options: ep.Options{Stream: m.stream, Active: l.active.view}, Tokens: l.tokens(l.rank), TopK: topK,
		X: l.results.view, ZeroCopy: l.zeroCopy, Experts: l.ids.view, Weights: l.weights.view, Handle: l.received.Handle, Out: l.sums.view,
	})
}

// useExperts runs a layer over the ranks that are present, and returns those that it lost.
func (p *process) useExperts(ctx context.Context, random *rand.Rand) (lost Set, _ error) {
	b, m, present, masked := p.buffer, p.onDevice, p.world.present, random.IntN(2) == 0
	l := &layer{rank: b.Rank(), ranks: b.Size(), salt: random.Uint32(), zeroCopy: random.IntN(2) == 0}
	l.prepare(m, masked, present)
	p.report(Report{Cue: Calling})
	var missing Set
	err := m.run(func() error { return l.dispatch(ctx, b, m) }, b.Err)
	if err == nil {
		missing, err = l.runExperts()
	}
	if err == nil {
		lost, _, err = lossIn(m.run(func() error { return l.combine(ctx, b, m) }, b.Err))
	}
	if masked {
		lost |= present &^ maskOf(l.active.values)
	}
	if err == nil && missing&present&^lost != 0 {
		err = fmt.Errorf("the rows of %v are missing", missing)
	}
	if err = cmp.Or(err, l.checkSums(present&^lost)); err != nil {
		return 0, fmt.Errorf("a layer (masked: %t, zero copy: %t) over %v, which lost %v: %w", masked, l.zeroCopy, present, lost, err)
	}
	p.report(Report{Call: &Call{Step: int(p.step), Place: "buffer", Name: "dispatch and combine", Mask: maskOf(l.active.values), Lost: lost}})
	return lost & present, nil
}
