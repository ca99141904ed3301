package pg

import (
	"errors"
	"sync"
	"sync/atomic"

	"github.com/mooncake-go/mooncake/internal/collective"
	"github.com/mooncake-go/mooncake/internal/cuda"
	"github.com/mooncake-go/mooncake/internal/fault"
	"github.com/mooncake-go/mooncake/tensor"
)

// gpuMask is the user's mask in GPU memory. Kernels write the changes that they make, and the host its own.
type gpuMask struct {
	used atomic.Bool

	mu      sync.Mutex
	view    tensor.View
	version uint64
}

// MirrorMask keeps ActiveRanks up to date, as ones and zeros, in int32 memory on the host or on a GPU.
// The memory may have any length, and is written until the group is closed or MirrorMask is called again.
// A GPU collective writes a mask on its own GPU in stream order.
func (g *Group) MirrorMask(mask tensor.View) error {
	if mask.DType() != tensor.Int32 {
		return fault.Argument("a mask has dtype int32, not %s", mask.DType())
	}
	if err := collective.CheckView("a mask", mask, mask.Device()); err != nil {
		return err
	}
	var onHost []int32
	if mask.Device() == tensor.Host {
		onHost, mask = tensor.Elements[int32](mask.Bytes()), tensor.View{}
	}
	g.team.Mirror(onHost)
	g.mask.mu.Lock()
	g.mask.view, g.mask.version = mask, 0
	g.mask.used.Store(mask.Len() > 0)
	g.mask.mu.Unlock()
	return errors.Join(g.device.mirrorMask(mask), g.uploadMask())
}

// showMask follows whatever may have changed the mask from the host.
func (s *shared) showMask() {
	if s.mask.used.Load() {
		if err := s.uploadMask(); err != nil {
			_ = s.team.Abandon(err)
		}
	}
}

func (s *shared) uploadMask() error {
	m := &s.mask
	m.mu.Lock()
	defer m.mu.Unlock()
	seating := s.team.Seating()
	if !m.used.Load() || m.version == seating.Version {
		return nil
	}
	device, err := cuda.Open(m.view.Device())
	if err != nil {
		return err
	}
	entries := make([]int32, m.view.Len())
	seating.WriteMask(entries)
	m.version = seating.Version
	return device.Setup.Upload(m.view.Address(), tensor.Of(entries).Bytes())
}
