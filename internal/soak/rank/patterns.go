package rank

import (
	"context"

	"github.com/mooncake-go/mooncake/pg"
	"github.com/mooncake-go/mooncake/tensor"
)

// flow is where a collective takes the data, which is all that the oracle needs to know of it.
type flow int

const (
	// splitsInput and splitsOutput say that the tensor has a part for each rank.
	splitsInput flow = 1 << iota
	splitsOutput
	reduces
	fromRoot
	toRoot
	// oneTensor is both input and output.
	oneTensor
	// object runs on the host, and is never in place.
	object
	noData
)

type pattern struct {
	name string
	flow flow
	run  func(ctx context.Context, g *pg.Group, c *collective) error
}

func (p *pattern) is(f flow) bool { return p.flow&f != 0 }

var patterns = []pattern{
	{"barrier", noData | oneTensor, func(ctx context.Context, g *pg.Group, _ *collective) error { return pg.Barrier(ctx, g) }},
	{"all_reduce", reduces | oneTensor, allReduce},
	{"all_reduce in the background", reduces | oneTensor, func(ctx context.Context, g *pg.Group, c *collective) error {
		return g.Start(ctx, func(ctx context.Context, g *pg.Group) error { return allReduce(ctx, g, c) }).Wait(ctx)
	}},
	{"reduce", reduces | oneTensor | toRoot, func(ctx context.Context, g *pg.Group, c *collective) error {
		return pg.Reduce(ctx, g, c.dst.view, c.op, c.root)
	}},
	{"broadcast", oneTensor | fromRoot, func(ctx context.Context, g *pg.Group, c *collective) error {
		return pg.Broadcast(ctx, g, c.dst.view, c.root)
	}},
	{"all_gather", splitsOutput, func(ctx context.Context, g *pg.Group, c *collective) error {
		return pg.AllGather(ctx, g, c.dst.view, c.src.view)
	}},
	{"gather", splitsOutput | toRoot, func(ctx context.Context, g *pg.Group, c *collective) error {
		return pg.Gather(ctx, g, c.dst.view, c.src.view, c.root)
	}},
	{"scatter", splitsInput | fromRoot, func(ctx context.Context, g *pg.Group, c *collective) error {
		return pg.Scatter(ctx, g, c.dst.view, c.src.view, c.root)
	}},
	{"reduce_scatter", splitsInput | reduces, func(ctx context.Context, g *pg.Group, c *collective) error {
		return pg.ReduceScatter(ctx, g, c.dst.view, c.src.view, c.op)
	}},
	{"all_to_all", splitsInput | splitsOutput, func(ctx context.Context, g *pg.Group, c *collective) error {
		return pg.AllToAllList(ctx, g, c.views(c.dst), c.views(c.src))
	}},
	{"all_gather_object", object | splitsOutput, func(ctx context.Context, g *pg.Group, c *collective) error {
		return c.keepAll(pg.AllGatherObjects(ctx, g, c.src.values))
	}},
	{"gather_object", object | splitsOutput | toRoot, func(ctx context.Context, g *pg.Group, c *collective) error {
		return c.keepAll(pg.GatherObjects(ctx, g, c.src.values, c.root))
	}},
	{"broadcast_object", object | fromRoot, func(ctx context.Context, g *pg.Group, c *collective) error {
		return c.keep(pg.BroadcastObject(ctx, g, c.src.values, c.root))
	}},
	{"scatter_object", object | splitsInput | fromRoot, func(ctx context.Context, g *pg.Group, c *collective) error {
		var values [][]int32
		for to := range c.slots {
			values = append(values, c.src.part(to, c.length).values)
		}
		return c.keep(pg.ScatterObjects(ctx, g, values, c.root))
	}},
}

func allReduce(ctx context.Context, g *pg.Group, c *collective) error {
	return pg.AllReduce(ctx, g, c.dst.view, c.op)
}

func (c *collective) views(a array[int32]) (views []tensor.View) {
	for slot := range c.slots {
		views = append(views, a.part(slot, c.length).view)
	}
	return views
}

// keep and keepAll put objects where the oracle looks for a result.
func (c *collective) keep(value []int32, err error) error {
	copy(c.dst.values, value)
	return err
}

func (c *collective) keepAll(values [][]int32, err error) error {
	if len(values) > 0 {
		clear(c.dst.values)
	}
	for from, value := range values {
		copy(c.dst.part(from, c.length).values, value)
	}
	return err
}
