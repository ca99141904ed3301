package ep

import (
	"cmp"
	"context"
	"errors"

	"github.com/mooncake-go/mooncake/gpu"
	"github.com/mooncake-go/mooncake/internal/fault"
	"github.com/mooncake-go/mooncake/internal/layout"
	"github.com/mooncake-go/mooncake/internal/transport/nvlink"
	"github.com/mooncake-go/mooncake/tensor"
)

// Mode says what a started call leaves to Pending.Finish.
type Mode uint8

const (
	whole Mode = iota
	// SendOnly sends now and receives in Finish. X may be overwritten in between; the other tensors
	// must be left alone. A call must be finished before the second call after it is made, and ranks
	// finish their calls in the same order.
	SendOnly
	// Async runs a GPU call on a stream of the buffer's own, beside the later work of the call's
	// stream, until Finish. Its tensors must be left alone until then. A host call runs at once.
	Async
)

// Pending is a call that was started. The zero Pending has nothing to finish.
type Pending struct {
	buffer *Buffer
	plane  plane
	// number is 0 unless the call has yet to receive.
	number uint64
	launch *nvlink.Launch
}

// combineAreas is how many zero-copy areas take turns.
const combineAreas = 2

// flights is a plane's account of its calls.
type flights struct {
	sent  uint64
	slots [layout.ExpertSlots]flight
	// area is the zero-copy area that was handed out last, for the shape lent.
	area int
	lent Shape
	// areaUsed says that a combine has read it since, so that the other is next.
	areaUsed bool
}

type flight struct {
	call call
	// unreceived is the call's number between its halves, and else 0.
	unreceived uint64
}

func (f *flights) state() *flights { return f }

// next returns the slot of the next call.
func (f *flights) next() (*flight, error) {
	slot := &f.slots[(f.sent+1)%layout.ExpertSlots]
	if slot.unreceived != 0 {
		return nil, fault.Argument("at most %d calls can be in flight: first receive the call before the last "+
			"(call its hook, or Finish)", layout.ExpertSlots)
	}
	return slot, nil
}

func (b *Buffer) start(ctx context.Context, made call, mode Mode) (Pending, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if err := b.team.Err(); err != nil {
		return Pending{}, err
	}
	p := b.planeOf(made.device)
	if b.last != nil && made.straddles() {
		p = b.last
	}
	f := p.state()
	slot, err := f.next()
	if err != nil {
		return Pending{}, err
	}
	slot.call = made
	c := &slot.call
	if err := b.admit(ctx, p, c); err != nil {
		return Pending{}, b.refuse(ctx, p, c.Stream, err)
	}
	// The caller will not finish a call that returns an error, even one of an earlier call.
	var earlier error
	if c.device != tensor.Host {
		earlier = b.Err()
	}
	if earlier != nil || (mode == Async && c.device == tensor.Host) {
		mode = whole
	}
	b.last = p
	f.sent++
	f.areaUsed = f.areaUsed || c.zeroCopy()
	pending := Pending{buffer: b, plane: p}
	if mode == Async {
		pending.launch, err = b.gpu.fork(ctx, c, f.sent)
	} else {
		err = p.run(ctx, c, f.sent, halves{sends: true, receives: mode != SendOnly})
	}
	if err = cmp.Or(earlier, err); err == nil && mode == SendOnly {
		pending.number, slot.unreceived = f.sent, f.sent
		return pending, nil
	}
	*slot = flight{}
	if err != nil {
		return Pending{}, err
	}
	return pending, nil
}

func (b *Buffer) admit(ctx context.Context, p plane, c *call) error {
	if err := c.check(b.Size()); err != nil {
		return err
	}
	if f := p.state(); c.zeroCopy() {
		if c.area = f.area; f.lent != c.shape() {
			return fault.Argument("a zero-copy combine reads the next combine buffer, which was not asked for with this shape")
		}
	}
	return p.admit(ctx, c)
}

func (b *Buffer) refuse(ctx context.Context, p plane, stream gpu.Stream, reason error) error {
	f := p.state()
	slot, err := f.next()
	if err != nil || b.team.Err() != nil {
		return reason
	}
	slot.call = call{Options: Options{Stream: stream}, device: stream.Device, reason: reason}
	if err = p.admit(ctx, &slot.call); err == nil {
		f.sent++
		err = p.run(ctx, &slot.call, f.sent, halves{sends: true, receives: true})
	}
	if err != nil {
		return errors.Join(reason, err)
	}
	return reason
}

// Finish receives a call that has only sent, on the stream or, for a host call, before it returns.
// For an Async call it holds back the stream's later work until the call has finished. It returns
// any error that is known by then. It can be captured, and may be repeated.
func (p Pending) Finish(ctx context.Context, stream gpu.Stream) error {
	b := p.buffer
	if b == nil {
		return nil
	}
	if p.launch != nil {
		return cmp.Or(join(ctx, p.launch, stream), b.Err())
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	slot := &p.plane.state().slots[p.number%layout.ExpertSlots]
	if p.number == 0 || slot.unreceived != p.number {
		return nil
	}
	c := &slot.call
	if c.device != tensor.Host && stream.Device != c.device {
		return fault.Argument("the call is on device %s, but the stream is on %s",
			tensor.DeviceName(c.device), tensor.DeviceName(stream.Device))
	}
	c.Stream = stream
	err := b.team.Err()
	if err == nil {
		err = p.plane.run(ctx, c, p.number, halves{receives: true})
	}
	if err == nil && c.device != tensor.Host {
		err = b.Err()
	}
	*slot = flight{}
	return err
}
