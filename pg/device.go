package pg

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/mooncake-go/mooncake/gpu"
	"github.com/mooncake-go/mooncake/internal/collective"
	"github.com/mooncake-go/mooncake/internal/cuda"
	"github.com/mooncake-go/mooncake/internal/fault"
	"github.com/mooncake-go/mooncake/internal/layout"
	"github.com/mooncake-go/mooncake/internal/node"
	"github.com/mooncake-go/mooncake/internal/p2p"
	"github.com/mooncake-go/mooncake/internal/transport/nvlink"
)

// devicePlane is a group's GPU side. It is set up by the first GPU call, so that a group which
// makes none needs no GPU memory, and programs may pick their GPU after making their groups.
type devicePlane struct {
	team *node.Team
	// window is nil before the first call and after close.
	window atomic.Pointer[nvlink.Window]

	// mu is held while work is enqueued.
	mu          sync.Mutex
	side        cuda.Stream
	order       *cuda.Order
	collectives *collective.Device
	transfers   *p2p.Device
}

// attach returns the stream for the driver. On an ArgumentError it returns the group's own stream,
// where the call's refusal can run. The caller holds mu.
func (d *devicePlane) attach(stream gpu.Stream) (cuda.Stream, error) {
	if err := d.team.Err(); err != nil {
		return cuda.Stream{}, err
	}
	if d.window.Load() == nil {
		if err := d.open(stream.Device); err != nil {
			return cuda.Stream{}, d.team.Abandon(err)
		}
	}
	if own := d.side.Device.Ordinal; stream.Device != own {
		return d.side, fault.Argument("the call is on device cuda:%d, but this group uses cuda:%d", stream.Device, own)
	}
	return cuda.Stream{Device: d.side.Device, Handle: stream.Handle}, nil
}

func (d *devicePlane) open(ordinal int) error {
	device, err := cuda.Open(ordinal)
	if err != nil {
		return err
	}
	// Loading a kernel may wait for those that are running, so all come before the window, without
	// which no peer launches one that waits for this rank.
	if d.collectives, err = collective.NewDevice(d.team, device); err != nil {
		return err
	}
	if d.transfers, err = p2p.NewDevice(d.team, device, collective.DeviceWindowBytes); err != nil {
		return err
	}
	if d.side, err = device.NewStream(cuda.Urgent); err != nil {
		return err
	}
	if d.order, err = device.NewOrder(); err != nil {
		return errors.Join(err, d.side.Destroy())
	}
	window, err := nvlink.Open(d.team, device, "gpu", collective.DeviceWindowBytes+p2p.DeviceWindowBytes(d.team.Size()))
	if err != nil {
		d.order.Destroy()
		return errors.Join(err, d.side.Destroy())
	}
	d.window.Store(window)
	return nil
}

func (d *devicePlane) collective(ctx context.Context, stream gpu.Stream, c *collective.Call) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	s, refusal := d.attach(stream)
	if s.Device == nil {
		return refusal
	}
	if refusal != nil {
		*c = collective.Refusal(d.team.Rank(), d.team.Size())
	}
	if err := d.collectives.Launch(ctx, d.window.Load(), d.order, s, c); err != nil {
		return err
	}
	if refusal != nil || c.Kind == collective.Refused {
		return refusal
	}
	return d.takeError()
}

func (d *devicePlane) refuse(ctx context.Context, stream gpu.Stream) {
	c := collective.Refusal(d.team.Rank(), d.team.Size())
	_ = d.collective(ctx, stream, &c)
}

func (d *devicePlane) transfer(ctx context.Context, stream gpu.Stream, m p2p.Message, willJoin bool) (*p2p.Transfer, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	s, refusal := d.attach(stream)
	if s.Device == nil {
		return nil, refusal
	}
	if err := d.window.Load().Map(ctx, m.Peer); err != nil {
		return nil, err
	}
	m.Refused = m.Refused || refusal != nil
	transfer, err := d.transfers.Post(d.window.Load(), s, m, willJoin && !m.Refused)
	if err == nil && m.Refused && transfer.Captured() {
		// Nothing else will join a refusal, and a graph must.
		err = transfer.Join(ctx, s)
	}
	return transfer, cmp.Or(refusal, err)
}

// fork runs calls with the group's own stream, after the work that stream has now.
func (d *devicePlane) fork(stream gpu.Stream, calls func(gpu.Stream) error) (*nvlink.Launch, error) {
	d.mu.Lock()
	s, err := d.attach(stream)
	side := d.side
	d.mu.Unlock()
	if s.Device == nil {
		return nil, err
	}
	if err != nil {
		// On the wrong device each of the calls refuses itself.
		return nil, calls(stream)
	}
	return nvlink.Fork(s, side, func() error { return calls(gpu.Stream{Device: stream.Device, Handle: side.Handle}) })
}

// takeError returns the group's failure, or else a kernel's report, which it returns only once.
func (d *devicePlane) takeError() error {
	window := d.window.Load()
	if window == nil {
		return d.team.Err()
	}
	words, reported := window.NextReport()
	switch {
	case !reported:
		return window.Err()
	case words[0] == layout.ReportTransferDiffers:
		return p2p.ReportedError(words)
	}
	return collective.ReportedError(words)
}

func (d *devicePlane) drain(ctx context.Context) error {
	if d.window.Load() == nil {
		return nil
	}
	return nvlink.Await(ctx, func() (bool, error) {
		d.mu.Lock()
		defer d.mu.Unlock()
		if d.window.Load() == nil {
			return true, nil
		}
		if done, err := d.transfers.JoinedAreDone(); !done {
			return false, err
		}
		return d.order.Last().Done()
	})
}

// close follows the team's end, which has stopped every kernel's wait.
func (d *devicePlane) close() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	window := d.window.Swap(nil)
	if window == nil {
		return nil
	}
	err := nvlink.Await(context.Background(), d.order.Last().Done)
	if d.order.Captured() {
		// A replay may be running on any stream.
		err = errors.Join(err, d.side.Device.Synchronize())
	}
	d.order.Destroy()
	return errors.Join(err, d.transfers.Close(), d.side.Destroy(), window.Close())
}
