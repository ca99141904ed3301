package ep_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/mooncake-go/mooncake/ep"
	"github.com/mooncake-go/mooncake/internal/ranktest"
	"github.com/mooncake-go/mooncake/pg"
	"github.com/mooncake-go/mooncake/tensor"
)

func requireError[E error](r *rank, err error, text string) E {
	var typed E
	require.ErrorAs(r.T, err, &typed)
	require.ErrorContains(r.T, err, text)
	return typed
}

func TestWrongDispatchStrandsNoPeer(t *testing.T) {
	wrongID := func(id int64) func(*rank, *ep.Dispatch) {
		return func(r *rank, d *ep.Dispatch) { r.Write(d.Experts.Slice(9, 10), tensor.Of([]int64{id})) }
	}
	cases := []struct {
		text  string
		spoil func(*rank, *ep.Dispatch)
	}{
		{"there are 7 tokens, but the most tokens per rank is 6", func(_ *rank, d *ep.Dispatch) { d.Tokens = 7 }},
		{"token 2 has the expert id 24", wrongID(24)},
		{"token 2 has the expert id -2", wrongID(-2)},
		{"token 2 has the expert id 4294967297", wrongID(1<<32 + 1)},
		{"the dtype of x must be bfloat16, not float32", func(r *rank, d *ep.Dispatch) { d.X = r.poisoned(tensor.Float32, d.X.Len()) }},
		{"the shape of the counts must be [L]", func(_ *rank, d *ep.Dispatch) { d.Out.Counts = d.Out.Counts.Slice(0, 1) }},
		{"the shape of the active ranks", func(r *rank, d *ep.Dispatch) { d.Active = r.Place(tensor.Of([]int32{1, 1})) }},
		{"the device of x is cuda:5", func(_ *rank, d *ep.Dispatch) { d.X = tensor.OnGPU(5, 4096, d.X.Len(), d.X.DType()) }},
		{"the address of x is 0", func(r *rank, d *ep.Dispatch) {
			if d.X = tensor.OnHost(nil, d.X.Len(), d.X.DType()); r.Stream.Device != tensor.Host {
				d.X = tensor.OnGPU(r.Stream.Device, 0, d.X.Len(), d.X.DType())
			}
		}},
		{"a multiple of the 3 ranks", func(_ *rank, d *ep.Dispatch) { d.Out.Handle.Shape.Experts = 25 }},
		{"top-k is at most 64", func(_ *rank, d *ep.Dispatch) { d.TopK = 65 }},
	}
	ranktest.OnEachDevice(t, func(t *testing.T, device int) {
		onRanks(t, ranktest.Goroutines, 3, device, func(r *rank) {
			l := fixedLayer(1, 3, small, 6, 4, true)
			for i, wrong := range cases {
				d, c := r.place(l)
				if r.number == i%3 {
					wrong.spoil(r, &d)
					_ = requireError[*pg.ArgumentError](r, r.outcome(r.buffer.Dispatch(r.Ctx, d)), wrong.text)
				} else {
					_ = requireError[*pg.MismatchError](r, r.outcome(r.buffer.Dispatch(r.Ctx, d)), "refused its call")
					require.Equal(r.T, make([]int32, l.local()), read[int32](r, d.Out.Counts))
				}
				_ = requireError[*pg.ArgumentError](r, r.outcome(r.buffer.Combine(r.Ctx, c)), "not from a successful dispatch")
				r.roundTrip(l)
			}
		})
	})
}

func TestRanksThatDisagree(t *testing.T) {
	ranktest.OnEachDevice(t, func(t *testing.T, device int) {
		onRanks(t, ranktest.Goroutines, 3, device, func(r *rank) {
			usual := fixedLayer(1, 3, small, 4, 4, true)
			for _, odd := range []struct {
				text  string
				shape ep.Shape
				fp8   bool
			}{
				{"hidden size 256", ep.Shape{MaxTokens: 6, Hidden: 256, Experts: 24}, true},
				{"12 experts", ep.Shape{MaxTokens: 6, Hidden: 128, Experts: 12}, true},
				{"at most 4 tokens", ep.Shape{MaxTokens: 4, Hidden: 128, Experts: 24}, true},
				{"dispatched bf16", small, false},
			} {
				d, _ := r.place(usual)
				if r.number == 1 {
					d, _ = r.place(fixedLayer(1, 3, odd.shape, 4, 4, odd.fp8))
				}
				_ = requireError[*pg.MismatchError](r, r.outcome(r.buffer.Dispatch(r.Ctx, d)), odd.text)
			}

			var combines [2]ep.Combine
			var d ep.Dispatch
			for i := range combines {
				d, combines[i] = r.place(usual)
				require.NoError(r.T, r.outcome(r.buffer.Dispatch(r.Ctx, d)))
			}
			_ = requireError[*pg.MismatchError](r, r.outcome(r.buffer.Combine(r.Ctx, combines[r.number%2])), "with the handle of")
			c := combines[0]
			if c.ZeroCopy = r.number == 0; c.ZeroCopy {
				_, err := r.buffer.NextCombineBuffer(r.Ctx, device, small)
				require.NoError(r.T, err)
			}
			_ = requireError[*pg.MismatchError](r, r.outcome(r.buffer.Combine(r.Ctx, c)), "zero copy")
			err := map[bool]func() error{
				true:  func() error { return r.buffer.Dispatch(r.Ctx, d) },
				false: func() error { return r.buffer.Combine(r.Ctx, c) },
			}[r.number == 0]()
			_ = requireError[*pg.MismatchError](r, r.outcome(err), "combined")
			r.roundTrip(usual)
		})
	})
}

func TestWrongCombine(t *testing.T) {
	ranktest.OnEachDevice(t, func(t *testing.T, device int) {
		onRanks(t, ranktest.Goroutines, 2, device, func(r *rank) {
			l := fixedLayer(1, 2, small, 6, 4, false)
			d, c := r.place(l)
			require.NoError(r.T, r.outcome(r.buffer.Dispatch(r.Ctx, d)))
			unasked := c
			unasked.ZeroCopy = true
			_ = requireError[*pg.ArgumentError](r, r.outcome(r.buffer.Combine(r.Ctx, unasked)), "next combine buffer")
			ids := l.batches[r.number].ids
			r.Write(c.Experts.Slice(5, 6), tensor.Of([]int64{(ids[5] + 1) % 24}))
			_ = requireError[*pg.ArgumentError](r, r.outcome(r.buffer.Combine(r.Ctx, c)), "token 1 has the expert id")
			for i := 1; i < len(ids); i += 2 {
				ids[i] = -1
			}
			r.Write(c.Experts, tensor.Of(ids))
			require.NoError(r.T, r.outcome(r.buffer.Combine(r.Ctx, c)))
			r.checkSums(l, c.Out)
		})
	})
}

func TestAbortOfAFailedGroupEndsAWaitInItsBuffer(t *testing.T) {
	ranktest.OnEachDevice(t, func(t *testing.T, device int) {
		onRanks(t, ranktest.Goroutines, 2, device, func(r *rank) {
			l := fixedLayer(1, 2, small, 6, 4, true)
			r.roundTrip(l)
			d, _ := r.place(l)
			r.Meet("ready")
			if group := r.Rank.World; r.number == 0 {
				require.Error(r.T, pg.Barrier(pg.WithTimeout(r.Ctx, time.Millisecond), group))
				time.AfterFunc(100*time.Millisecond, group.Abort)
				require.ErrorIs(r.T, r.outcome(r.buffer.Dispatch(r.Ctx, d)), pg.ErrAborted)
			}
			r.Meet("aborted")
		})
	})
}

func TestShutdownEndsAGPUCallWithItsContext(t *testing.T) {
	ranktest.NeedGPU(t)
	onRanks(t, ranktest.Processes, 2, 0, func(r *rank) {
		l := fixedLayer(1, 2, small, 6, 4, true)
		r.roundTrip(l)
		if d, _ := r.place(l); r.number == 0 {
			require.NoError(r.T, r.buffer.Dispatch(r.Ctx, d))
			ctx, cancel := context.WithTimeout(r.Ctx, 100*time.Millisecond)
			defer cancel()
			require.ErrorIs(r.T, r.buffer.Shutdown(ctx), context.DeadlineExceeded)
		}
		r.Meet("shut down")
	})
}

func TestCallLargerThanTheGPUBuffer(t *testing.T) {
	ranktest.NeedGPU(t)
	onRanks(t, ranktest.Goroutines, 2, 0, func(r *rank) {
		l := fixedLayer(1, 2, small, 6, 4, true)
		r.roundTrip(l)
		d, _ := r.place(fixedLayer(1, 2, ep.Shape{MaxTokens: 512, Hidden: 1024, Experts: 2}, 1, 64, false))
		_ = requireError[*pg.ArgumentError](r, r.outcome(r.buffer.Dispatch(r.Ctx, d)), "the call needs a buffer of")
		r.roundTrip(l)
	})
}

func TestBuffersOfDifferentSizes(t *testing.T) {
	ranktest.Goroutines(t, 2, func(r *ranktest.Rank) {
		_, err := ep.NewBuffer(r.Ctx, r.World, ep.Config{Bytes: r.World.Rank()})
		var mismatch *pg.MismatchError
		require.ErrorAs(r.T, err, &mismatch)
	})
}
