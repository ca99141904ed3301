package cuda

// Order keeps launches that share memory one after another, whichever streams they are put on.
// A capture is ordered only within itself: CUDA lets no event cross its edge.
type Order struct {
	// eager follows the last launch that was not captured, and captured the last one that was.
	eager, captured mark
	capture         uint64
}

type mark struct {
	event    Event
	stream   Stream
	recorded bool
}

// NewOrder returns an order with no launch in it.
func (d *Device) NewOrder() (o *Order, err error) {
	o = &Order{}
	if o.eager.event, err = d.NewEvent(false); err != nil {
		return nil, err
	}
	if o.captured.event, err = d.NewEvent(false); err != nil {
		_ = o.eager.event.Destroy()
		return nil, err
	}
	return o, nil
}

// Append runs enqueue, which puts work on s, so that its work follows all that was appended before.
func (o *Order) Append(s Stream, enqueue func() error) error {
	capture, err := s.CaptureID()
	if err != nil {
		return err
	}
	if err := o.Follow(s, capture); err != nil {
		return err
	}
	last := &o.eager
	if capture != 0 {
		last, o.capture = &o.captured, capture
	}
	if err := enqueue(); err != nil {
		return err
	}
	last.stream, last.recorded = s, true
	return s.Record(last.event)
}

// Follow holds back the later work of s, which is in the given capture, until the appended work has finished.
func (o *Order) Follow(s Stream, capture uint64) error {
	last := &o.eager
	if capture != 0 {
		last = &o.captured
	}
	if !last.recorded || last.stream == s || (capture != 0 && capture != o.capture) {
		return nil
	}
	return s.Wait(last.event)
}

// Last returns an event for the appended work that was not captured.
func (o *Order) Last() Event { return o.eager.event }

// Captured reports whether any appended work was captured, and so may be replayed on any stream.
func (o *Order) Captured() bool { return o.capture != 0 }

// Destroy frees the order's events.
func (o *Order) Destroy() {
	_ = o.eager.event.Destroy()
	_ = o.captured.event.Destroy()
}
