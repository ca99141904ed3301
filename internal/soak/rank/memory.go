package rank

import (
	"cmp"

	"github.com/mooncake-go/mooncake/gpu"
	"github.com/mooncake-go/mooncake/tensor"
)

const alignment = 256

// memory holds one call's tensors. The rank reads and writes them on the host, and a GPU has a twin of each.
type memory struct {
	stream     gpu.Stream
	host, twin tensor.View
	used       int
}

// newMemories returns the memory for calls on the host, and that for calls on the device.
func newMemories(device, ranks int) (onHost, onDevice *memory, err error) {
	// The largest call has an input and an output, each with int32 parts for all ranks.
	arenaBytes := 2 * ranks * mostElements * 4
	arena := tensor.Of(make([]byte, arenaBytes))
	onHost = &memory{stream: gpu.Stream{Device: tensor.Host}, host: arena}
	if device == tensor.Host {
		return onHost, onHost, nil
	}
	onDevice = &memory{host: arena}
	if onDevice.stream, err = gpu.NewStream(device); err == nil {
		onDevice.twin, err = gpu.Alloc(device, tensor.Uint8, arenaBytes)
	}
	return onHost, onDevice, err
}

func (m *memory) onGPU() bool { return m.stream.Device != tensor.Host }

func (m *memory) reset() { m.used = 0 }

// array is a tensor's elements on the host, and the view of it that a call takes.
type array[T tensor.Element] struct {
	values []T
	view   tensor.View
}

func allocate[T tensor.Element](m *memory, length int) array[T] {
	dtype, at := tensor.DTypeOf[T](), m.used
	raw := m.host.Bytes()[at:][:length*dtype.Size()]
	m.used += (len(raw) + alignment) / alignment * alignment
	a := array[T]{tensor.Elements[T](raw), tensor.OfBytes(raw, dtype)}
	if m.onGPU() {
		a.view = tensor.OnGPU(m.stream.Device, m.twin.Address()+uint64(at), length, dtype)
	}
	return a
}

// part returns one of the equal parts that the array is cut into.
func (a array[T]) part(index, length int) array[T] {
	return array[T]{a.values[index*length:][:length], a.view.Slice(index*length, (index+1)*length)}
}

func (m *memory) copy(to, from tensor.View) error {
	if m.onGPU() {
		return gpu.Copy(m.stream, to, from)
	}
	copy(to.Bytes(), from.Bytes())
	return nil
}

// run makes a call on the arrays, and waits for it. later returns the error of work that was only enqueued.
func (m *memory) run(call, later func() error) error {
	if !m.onGPU() {
		return call()
	}
	host, twin := m.host.Slice(0, m.used), m.twin.Slice(0, m.used)
	if err := gpu.Copy(m.stream, twin, host); err != nil {
		return err
	}
	err := call()
	if err = cmp.Or(gpu.Copy(m.stream, host, twin), err); err != nil {
		return err
	}
	return later()
}
