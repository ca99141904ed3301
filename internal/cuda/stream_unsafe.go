package cuda

import (
	"context"
	"errors"
	"math"
	"time"
	"unsafe"

	"github.com/mooncake-go/mooncake/internal/task"
)

var (
	cuStreamCreateWithPriority = declare("cuStreamCreateWithPriority")
	cuStreamDestroy            = declare("cuStreamDestroy_v2")
	cuStreamQuery              = declare("cuStreamQuery")
	cuStreamWaitEvent          = declare("cuStreamWaitEvent")
	cuEventCreate              = declare("cuEventCreate")
	cuEventDestroy             = declare("cuEventDestroy_v2")
	cuEventRecord              = declare("cuEventRecord")
	cuEventQuery               = declare("cuEventQuery")
	cuEventElapsedTime         = declare("cuEventElapsedTime")
)

// Stream is a CUstream on a device. A zero Handle is the device's default stream.
type Stream struct {
	Device *Device
	Handle uintptr
}

// Priority says whose blocks a GPU starts first.
type Priority int32

// The driver clamps priorities to what the GPU has.
const (
	Normal Priority = 0
	Urgent Priority = math.MinInt16
)

// NewStream returns a stream that does not wait for the default stream.
func (d *Device) NewStream(priority Priority) (Stream, error) {
	const nonBlocking = 1
	s := Stream{Device: d}
	err := d.call(cuStreamCreateWithPriority, uintptr(unsafe.Pointer(&s.Handle)), nonBlocking, uintptr(priority))
	return s, err
}

// Destroy frees the stream once its work has finished.
func (s Stream) Destroy() error { return s.Device.call(cuStreamDestroy, s.Handle) }

// Synchronize blocks until the stream's work has finished. The driver's own wait would keep a core busy.
func (s Stream) Synchronize() error {
	return task.Poll(context.Background(), func() (bool, error) { return ready(s.Device.call(cuStreamQuery, s.Handle)) })
}

// Record makes e stand for the work that the stream has now.
func (s Stream) Record(e Event) error { return s.Device.enqueue(cuEventRecord, e.handle, s.Handle) }

// Wait holds back the stream's later work until what e now stands for has finished.
func (s Stream) Wait(e Event) error {
	return s.Device.enqueue(cuStreamWaitEvent, s.Handle, e.handle, 0)
}

// Event is a CUevent.
type Event struct {
	device *Device
	handle uintptr
}

// NewEvent returns an event. One that is not timed is cheaper.
func (d *Device) NewEvent(timed bool) (Event, error) {
	const disableTiming = 2
	flags := uintptr(disableTiming)
	if timed {
		flags = 0
	}
	e := Event{device: d}
	err := d.call(cuEventCreate, uintptr(unsafe.Pointer(&e.handle)), flags)
	return e, err
}

// Destroy frees the event. Streams that wait for it still do.
func (e Event) Destroy() error { return e.device.call(cuEventDestroy, e.handle) }

// Done reports whether the recorded work has finished. It must not have been captured.
func (e Event) Done() (bool, error) { return ready(e.device.call(cuEventQuery, e.handle)) }

// Time returns how long the GPU takes over the work that enqueue puts on the stream.
func (s Stream) Time(enqueue func() error) (elapsed time.Duration, err error) {
	var events [2]Event
	for i := range events {
		if events[i], err = s.Device.NewEvent(true); err != nil {
			return 0, err
		}
		defer func() { err = errors.Join(err, events[i].Destroy()) }()
	}
	if err := errors.Join(s.Record(events[0]), enqueue(), s.Record(events[1]), s.Synchronize()); err != nil {
		return 0, err
	}
	var milliseconds float32
	err = s.Device.call(cuEventElapsedTime, uintptr(unsafe.Pointer(&milliseconds)), events[0].handle, events[1].handle)
	return time.Duration(float64(milliseconds) * float64(time.Millisecond)), err
}
