package ep

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/mooncake-go/mooncake/internal/fault"
	"github.com/mooncake-go/mooncake/internal/layout"
	"github.com/mooncake-go/mooncake/internal/memfd"
	"github.com/mooncake-go/mooncake/internal/roster"
	"github.com/mooncake-go/mooncake/internal/transport/nvlink"
	"github.com/mooncake-go/mooncake/tensor"
)

// board is where a rank says, in its host window, what GPU memory it has or wants.
type board struct {
	Wanted atomic.Uint64
	// Enqueued counts the GPU calls that the rank has begun to enqueue.
	Enqueued atomic.Uint64
	// areaBytes names the rank's zero-copy windows.
	areaBytes [layout.MaxCombineWindows]atomic.Int64
}

var wantedAt, enqueuedAt = boardAt + offsetOf[board]("Wanted"), boardAt + offsetOf[board]("Enqueued")

func (h *hostPlane) board(rank int) *board { return memfd.At[board](h.window.Of(rank), boardAt) }

func (b *board) has(areaBytes int) bool {
	for i := range b.areaBytes {
		if b.areaBytes[i].Load() == int64(areaBytes) {
			return true
		}
	}
	return false
}

// agreeOnBytes returns the most that any rank wants, so that windows match even if calls do not.
func (h *hostPlane) agreeOnBytes(ctx context.Context, wanted int) (int, error) {
	others := h.team.View(0).Others
	h.window.Signal(others, wantedAt, uint64(wanted))
	if err := h.window.Await(ctx, others, wantedAt, 1, h.team.Timeout); err != nil {
		return 0, err
	}
	for _, other := range others {
		wanted = max(wanted, int(h.board(other).Wanted.Load()))
	}
	return wanted, nil
}

// combineWindow holds the two zero-copy areas of one size. It is kept until the buffer closes,
// since graphs may hold its address.
type combineWindow struct {
	window    *nvlink.Window
	areaBytes int
	mapped    bool
}

func (s Shape) areaBytes() int { return aligned(2 * s.Rows() * s.Hidden) }

func (g *gpuPlane) windowFor(shape Shape) *combineWindow {
	if i := slices.IndexFunc(g.areas, func(w *combineWindow) bool { return w.areaBytes == shape.areaBytes() }); i >= 0 {
		return g.areas[i]
	}
	return nil
}

func (g *gpuPlane) combineArea(_ context.Context, device int, shape Shape, area int) (tensor.View, error) {
	if g.plane.Load() == nil {
		return tensor.View{}, fault.Argument("the next combine buffer follows a dispatch on the same device")
	}
	if err := g.checkDevice(device); err != nil {
		return tensor.View{}, err
	}
	w := g.windowFor(shape)
	if w == nil {
		if len(g.areas) == layout.MaxCombineWindows {
			return tensor.View{}, fault.Argument("a buffer has zero-copy memory for at most %d shapes", layout.MaxCombineWindows)
		}
		w = &combineWindow{areaBytes: shape.areaBytes()}
		var err error
		if w.window, err = nvlink.Open(g.team, g.side().Device, fmt.Sprint("combine ", w.areaBytes), combineAreas*w.areaBytes); err != nil {
			return tensor.View{}, err
		}
		g.host.board(g.team.Rank()).areaBytes[len(g.areas)].Store(int64(w.areaBytes))
		g.areas = append(g.areas, w)
	}
	return tensor.OnGPU(device, w.window.Local()+uint64(area*w.areaBytes), shape.Rows()*shape.Hidden, tensor.BFloat16), nil
}

// mapPeers maps the peers' windows of w's size, once they have reached the call with that number.
// A peer that has none by then is making another call, which the kernels will report.
func (g *gpuPlane) mapPeers(ctx context.Context, w *combineWindow, number uint64) error {
	if w.mapped {
		return nil
	}
	others := g.team.View(0).Others
	if err := g.host.window.Await(ctx, others, enqueuedAt, number, g.team.Timeout); err != nil {
		return err
	}
	ready := slices.DeleteFunc(slices.Clone(others), func(other int) bool { return !g.host.board(other).has(w.areaBytes) })
	w.mapped = len(ready) == len(others)
	var seats []roster.Seat
	for _, rank := range ready {
		seats = append(seats, g.team.Seating().Seats[rank])
	}
	return w.window.Install(ctx, seats...)
}
