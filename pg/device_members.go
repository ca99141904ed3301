package pg

import (
	"context"
	"errors"

	"github.com/mooncake-go/mooncake/tensor"
)

// ifOpen runs work, with no other call being enqueued, if there has been a GPU call.
func (d *devicePlane) ifOpen(work func(*gpuPlane) error) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if plane := d.plane.Load(); plane != nil {
		return work(plane)
	}
	return nil
}

func (d *devicePlane) pause(ctx context.Context, propose func(rounds uint64) error) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if plane := d.plane.Load(); plane != nil {
		return plane.Pause(ctx, propose)
	}
	return propose(0)
}

func (d *devicePlane) reset(ctx context.Context) error {
	return d.ifOpen(func(p *gpuPlane) error { return errors.Join(p.Reset(ctx), p.transfers.Reset(ctx)) })
}

func (d *devicePlane) joined(ctx context.Context) error {
	return d.ifOpen(func(p *gpuPlane) error { return errors.Join(p.Joined(ctx), p.transfers.Joined(ctx)) })
}

func (d *devicePlane) mirrorMask(mask tensor.View) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.mask = mask
	return d.giveMask()
}

// giveMask has the kernels keep the mask, if it is on their GPU. The caller holds mu.
func (d *devicePlane) giveMask() error {
	plane := d.plane.Load()
	switch {
	case plane == nil:
		return nil
	case d.mask.Device() != plane.Side.Device.Ordinal:
		return plane.MirrorMask(tensor.View{})
	}
	return plane.MirrorMask(d.mask)
}

// Mark is a place in the order of a group's GPU collectives.
type Mark uint64

// Mark returns the place after the GPU collectives so far.
func (g *Group) Mark() Mark {
	if plane := g.device.plane.Load(); plane != nil {
		return Mark(plane.Launches())
	}
	return 0
}

// LostBetween returns what the GPU collectives between two marks have lost so far, or nil. Unlike the
// group's errors, which come once and perhaps to a later call, it can be asked of any recent ones.
func (g *Group) LostBetween(from, to Mark) *LostError {
	if plane := g.device.plane.Load(); plane != nil {
		return plane.LostIn(uint64(from), uint64(to))
	}
	return nil
}
