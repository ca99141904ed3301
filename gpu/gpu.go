// Package gpu gives Go programs the GPU memory, streams and graphs that collectives work with.
// Memory and streams that another CUDA library made work as well: see tensor.OnGPU and Stream.
package gpu

import (
	"math"

	"github.com/mooncake-go/mooncake/internal/cuda"
	"github.com/mooncake-go/mooncake/internal/fault"
	"github.com/mooncake-go/mooncake/tensor"
)

// ErrNoGPU is wrapped by errors on a machine that has no GPU or no driver.
var ErrNoGPU = cuda.ErrNoGPU

// Count returns the number of GPUs that this process can use, which is 0 without a driver.
func Count() int {
	count, _ := cuda.Count()
	return count
}

// Name returns a GPU's product name.
func Name(device int) (string, error) {
	d, err := cuda.Open(device)
	if err != nil {
		return "", err
	}
	return d.Name, nil
}

// Alloc returns length elements of new memory on a GPU. Their values are undefined.
func Alloc(device int, dtype tensor.DType, length int) (tensor.View, error) {
	if length < 0 || length > math.MaxInt/dtype.Size() {
		return tensor.View{}, fault.Argument("cannot allocate %d elements", length)
	}
	d, err := cuda.Open(device)
	if err != nil {
		return tensor.View{}, err
	}
	address, err := d.Alloc(max(1, length*dtype.Size()))
	if err != nil {
		return tensor.View{}, err
	}
	return tensor.OnGPU(device, address, length, dtype), nil
}

// Free frees what Alloc returned. It may wait for all of this process's work on that GPU.
func Free(memory tensor.View) error {
	d, err := cuda.Open(memory.Device())
	if err != nil {
		return err
	}
	return d.Free(memory.Address())
}

// Copy copies between views of one type and length, on the host or the stream's GPU, after the
// stream's earlier work. If either is on the host, it waits until the copy has finished.
func Copy[To, From tensor.Data](stream Stream, to To, from From) error {
	dst, src := tensor.ViewOf(to), tensor.ViewOf(from)
	if dst.Len() != src.Len() || dst.DType() != src.DType() {
		return fault.Argument("cannot copy %s to %s", src, dst)
	}
	return stream.with(func(s cuda.Stream) error {
		switch {
		case dst.Len() == 0:
			return nil
		case dst.Device() == tensor.Host && src.Device() == tensor.Host:
			copy(dst.Bytes(), src.Bytes())
			return nil
		case dst.Device() == tensor.Host:
			return s.Download(dst.Bytes(), src.Address())
		case src.Device() == tensor.Host:
			return s.Upload(dst.Address(), src.Bytes())
		}
		return s.Copy(dst.Address(), src.Address(), dst.Size())
	})
}

// Fill enqueues setting every byte of a view on the stream's GPU.
func Fill(stream Stream, memory tensor.View, value byte) error {
	if memory.Device() != stream.Device {
		return fault.Argument("cannot fill %s from a stream on %s", memory, tensor.DeviceName(stream.Device))
	}
	return stream.with(func(s cuda.Stream) error { return s.Fill(memory.Address(), value, memory.Size()) })
}
