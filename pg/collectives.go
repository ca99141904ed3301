package pg

import (
	"context"

	"github.com/mooncake-go/mooncake/internal/collective"
	"github.com/mooncake-go/mooncake/tensor"
)

// Barrier finishes once every rank has called it. On a GPU it holds back the stream, not the caller.
func Barrier(ctx context.Context, g *Group) error {
	return g.run(ctx, &collective.Call{Kind: collective.Barrier})
}

// AllReduce replaces data on every rank with the reduction of all ranks' data.
func AllReduce[D tensor.Data](ctx context.Context, g *Group, data D, op Op) error {
	v := tensor.ViewOf(data)
	return g.run(ctx, &collective.Call{Kind: collective.AllReduce, Input: v, Output: v, Reduction: op.reduction})
}

// Reduce replaces the root's data with the reduction of all ranks' data. The others' is unchanged.
func Reduce[D tensor.Data](ctx context.Context, g *Group, data D, op Op, root int) error {
	v := tensor.ViewOf(data)
	return g.run(ctx, &collective.Call{Kind: collective.Reduce, Input: v, Output: v, Reduction: op.reduction, Root: root})
}

// Broadcast replaces data on every rank with the root's.
func Broadcast[D tensor.Data](ctx context.Context, g *Group, data D, root int) error {
	v := tensor.ViewOf(data)
	return g.run(ctx, &collective.Call{Kind: collective.Broadcast, Input: v, Output: v, Root: root})
}

// AllGather fills dst with every rank's src, in rank order. src may be this rank's part of dst.
func AllGather[D tensor.Data](ctx context.Context, g *Group, dst, src D) error {
	return g.run(ctx, &collective.Call{Kind: collective.AllGather, Outputs: flat(dst), Input: tensor.ViewOf(src)})
}

// AllGatherList fills dst[r] with the src of rank r. The ranks' lengths may differ.
func AllGatherList[D tensor.Data](ctx context.Context, g *Group, dst []D, src D) error {
	return g.run(ctx, &collective.Call{Kind: collective.AllGather, Outputs: list(dst), Input: tensor.ViewOf(src)})
}

// Gather is AllGather to the root alone. On other ranks dst is ignored.
func Gather[D tensor.Data](ctx context.Context, g *Group, dst, src D, root int) error {
	return g.run(ctx, &collective.Call{Kind: collective.Gather, Outputs: flat(dst), Input: tensor.ViewOf(src), Root: root})
}

// GatherList is AllGatherList to the root alone. On other ranks dst is ignored.
func GatherList[D tensor.Data](ctx context.Context, g *Group, dst []D, src D, root int) error {
	return g.run(ctx, &collective.Call{Kind: collective.Gather, Outputs: list(dst), Input: tensor.ViewOf(src), Root: root})
}

// Scatter cuts the root's src into equal parts, and fills dst on rank r with part r.
// On other ranks src is ignored.
func Scatter[D tensor.Data](ctx context.Context, g *Group, dst, src D, root int) error {
	return g.run(ctx, &collective.Call{Kind: collective.Scatter, Output: tensor.ViewOf(dst), Inputs: flat(src), Root: root})
}

// ScatterList fills dst on rank r with the root's src[r]. On other ranks src is ignored.
func ScatterList[D tensor.Data](ctx context.Context, g *Group, dst D, src []D, root int) error {
	return g.run(ctx, &collective.Call{Kind: collective.Scatter, Output: tensor.ViewOf(dst), Inputs: list(src), Root: root})
}

// ReduceScatter cuts each rank's src into equal parts, and fills dst on rank r with the reduction
// of all ranks' part r. dst may be one of the parts.
func ReduceScatter[D tensor.Data](ctx context.Context, g *Group, dst, src D, op Op) error {
	return g.run(ctx, &collective.Call{
		Kind: collective.ReduceScatter, Output: tensor.ViewOf(dst), Inputs: flat(src), Reduction: op.reduction,
	})
}

// ReduceScatterList fills dst on rank r with the reduction of all ranks' src[r].
func ReduceScatterList[D tensor.Data](ctx context.Context, g *Group, dst D, src []D, op Op) error {
	return g.run(ctx, &collective.Call{
		Kind: collective.ReduceScatter, Output: tensor.ViewOf(dst), Inputs: list(src), Reduction: op.reduction,
	})
}

// AllToAll cuts dst and src into equal parts, and fills part r of dst with the part that rank r has
// for this rank. dst may be src.
func AllToAll[D tensor.Data](ctx context.Context, g *Group, dst, src D) error {
	return g.run(ctx, &collective.Call{Kind: collective.AllToAll, Outputs: flat(dst), Inputs: flat(src)})
}

// AllToAllList fills dst[r] with the entry of src that rank r has for this rank. Lengths may differ
// from pair to pair. Split makes such lists from one buffer.
func AllToAllList[D tensor.Data](ctx context.Context, g *Group, dst, src []D) error {
	return g.run(ctx, &collective.Call{Kind: collective.AllToAll, Outputs: list(dst), Inputs: list(src)})
}

func flat[D tensor.Data](data D) collective.Parts { return collective.Parts{Flat: tensor.ViewOf(data)} }

func list[D tensor.Data](parts []D) collective.Parts {
	if views, ok := any(parts).([]tensor.View); ok && views != nil {
		return collective.Parts{List: views}
	}
	views := make([]tensor.View, len(parts))
	for i, part := range parts {
		views[i] = tensor.ViewOf(part)
	}
	return collective.Parts{List: views}
}
