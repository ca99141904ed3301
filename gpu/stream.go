package gpu

import (
	"errors"
	"time"

	"github.com/mooncake-go/mooncake/internal/cuda"
)

// Stream is a CUDA stream: a queue of work on one GPU.
type Stream struct {
	// Device is the GPU's ordinal.
	Device int
	// Handle is a cudaStream_t in the GPU's primary context, or 0 for the default stream.
	Handle uintptr
}

// NewStream returns a stream that does not wait for the default stream.
func NewStream(device int) (Stream, error) {
	d, err := cuda.Open(device)
	if err != nil {
		return Stream{}, err
	}
	s, err := d.NewStream(cuda.Normal)
	return Stream{Device: device, Handle: s.Handle}, err
}

func (s Stream) with(use func(cuda.Stream) error) error {
	d, err := cuda.Open(s.Device)
	if err != nil {
		return err
	}
	return use(cuda.Stream{Device: d, Handle: s.Handle})
}

// Close frees a stream that NewStream made, once its work has finished.
func (s Stream) Close() error { return s.with(cuda.Stream.Destroy) }

// Synchronize blocks until the stream's work has finished.
func (s Stream) Synchronize() error { return s.with(cuda.Stream.Synchronize) }

// After holds back the stream's later work until what other has now has finished. In a capture it
// forks a stream from the captured one, or joins it back.
func (s Stream) After(other Stream) error {
	return other.with(func(first cuda.Stream) error {
		event, err := first.Device.NewEvent(false)
		if err != nil {
			return err
		}
		return errors.Join(first.Record(event),
			s.with(func(second cuda.Stream) error { return second.Wait(event) }), event.Destroy())
	})
}

// Time returns how long the GPU takes over the work that enqueue puts on the stream.
func (s Stream) Time(enqueue func() error) (elapsed time.Duration, err error) {
	err = s.with(func(s cuda.Stream) error {
		elapsed, err = s.Time(enqueue)
		return err
	})
	return elapsed, err
}

// Graph is captured work that can be replayed.
type Graph struct{ graph cuda.Graph }

// Capture records the work that enqueue puts on the stream, without running it.
func (s Stream) Capture(enqueue func() error) (g Graph, err error) {
	err = s.with(func(s cuda.Stream) error {
		g.graph, err = s.Capture(enqueue)
		return err
	})
	return g, err
}

// Replay puts a graph's work on the stream.
func (s Stream) Replay(g Graph) error {
	return s.with(func(s cuda.Stream) error { return s.Replay(g.graph) })
}

// Close frees the graph once its replays have finished.
func (g Graph) Close() error { return g.graph.Destroy() }
