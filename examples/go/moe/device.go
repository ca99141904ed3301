package main

import (
	"github.com/mooncake-go/mooncake/gpu"
	"github.com/mooncake-go/mooncake/tensor"
)

// device is the host or a GPU.
type device struct {
	ordinal int
	stream  gpu.Stream
}

func pickDevice(onGPU bool, rank int) device {
	if !onGPU {
		return device{ordinal: tensor.Host}
	}
	stream, err := gpu.NewStream(rank % max(gpu.Count(), 1))
	check(err)
	return device{stream.Device, stream}
}

// put returns the values on the device. The program's exit frees them.
func put[T tensor.Element](d device, values []T) tensor.View {
	if d.ordinal == tensor.Host {
		return tensor.Of(values)
	}
	view, err := gpu.Alloc(d.ordinal, tensor.DTypeOf[T](), len(values))
	check(err)
	check(gpu.Copy(d.stream, view, tensor.Of(values)))
	return view
}

// get returns a view's values, after the stream's earlier work.
func get[T tensor.Element](d device, view tensor.View) []T {
	if d.ordinal == tensor.Host {
		return tensor.Elements[T](view.Bytes())
	}
	values := make([]T, view.Len())
	check(gpu.Copy(d.stream, tensor.Of(values), view))
	return values
}
