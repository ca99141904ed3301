package rank

import (
	"context"
	"fmt"

	"github.com/mooncake-go/mooncake/internal/bench/wire"
	"github.com/mooncake-go/mooncake/pg"
)

// workload is a call with its buffers.
type workload struct {
	*memory
	call func() error
	// reset restores the input and spoils the output.
	reset  func()
	output func() []byte
	// failure returns an error that a GPU call met after it had returned.
	failure func() error
}

func loadCollective(ctx context.Context, world *pg.Group, m *memory, c *wire.Call, input []byte) (*workload, error) {
	const root, tag = 0, 0
	g, dtype, op := world.On(m.stream), wire.DTypes[c.DType], wire.Reductions[c.Reduce]
	in, out := m.place(input, dtype), m.alloc(dtype, c.Output)
	next, previous := (g.Rank()+1)%g.Size(), (g.Rank()+g.Size()-1)%g.Size()
	first := func() error { return pg.Send(ctx, g, in, next, tag) }
	second := func() error {
		_, err := pg.Recv(ctx, g, out, previous, tag)
		return err
	}
	if g.Rank()%2 == 1 {
		first, second = second, first
	}
	call, known := map[string]func() error{
		"all_reduce":     func() error { return pg.AllReduce(ctx, g, out, op) },
		"reduce":         func() error { return pg.Reduce(ctx, g, out, op, root) },
		"broadcast":      func() error { return pg.Broadcast(ctx, g, out, root) },
		"all_gather":     func() error { return pg.AllGather(ctx, g, out, in) },
		"gather":         func() error { return pg.Gather(ctx, g, out, in, root) },
		"scatter":        func() error { return pg.Scatter(ctx, g, out, in, root) },
		"reduce_scatter": func() error { return pg.ReduceScatter(ctx, g, out, in, op) },
		"all_to_all":     func() error { return pg.AllToAll(ctx, g, out, in) },
		"barrier":        func() error { return pg.Barrier(ctx, g) },
		"send_recv":      inTurn(first, second),
	}[c.Operation]
	if !known {
		return nil, fmt.Errorf("the Go ranks have no operation %q", c.Operation)
	}
	reset := func() { m.spoil(out) }
	if c.InPlace {
		reset = func() { m.copy(out, in) }
	}
	return &workload{memory: m, call: call, reset: reset, output: func() []byte { return m.read(out) }, failure: g.Err}, m.err
}

func inTurn(first, second func() error) func() error {
	return func() error {
		if err := first(); err != nil {
			return err
		}
		return second()
	}
}
