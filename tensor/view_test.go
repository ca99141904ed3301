package tensor

import (
	"reflect"
	"testing"

	"github.com/stretchr/testify/assert"
)

func checkElement[T Element](t *testing.T, dtype DType, name string) {
	t.Run(reflect.TypeFor[T]().Name(), func(t *testing.T) {
		elements := make([]T, 3)
		view := Of(elements)
		assert.Equal(t, dtype, DTypeOf[T]())
		assert.Equal(t, dtype, view.DType())
		assert.Equal(t, 3, view.Len())
		assert.Equal(t, 3*int(reflect.TypeFor[T]().Size()), view.Size())
		assert.Equal(t, "3 "+name+" on cpu", view.String())

		back := Elements[T](view.Bytes())
		assert.Len(t, back, 3)
		assert.Same(t, &elements[0], &back[0])
	})
}

func TestViewOfEveryElement(t *testing.T) {
	checkElement[bool](t, Bool, "bool")
	checkElement[int8](t, Int8, "int8")
	checkElement[uint8](t, Uint8, "uint8")
	checkElement[int16](t, Int16, "int16")
	checkElement[uint16](t, Uint16, "uint16")
	checkElement[int32](t, Int32, "int32")
	checkElement[uint32](t, Uint32, "uint32")
	checkElement[int64](t, Int64, "int64")
	checkElement[int](t, Int64, "int64")
	checkElement[uint64](t, Uint64, "uint64")
	checkElement[F16](t, Float16, "float16")
	checkElement[BF16](t, BFloat16, "bfloat16")
	checkElement[float32](t, Float32, "float32")
	checkElement[float64](t, Float64, "float64")
	checkElement[complex64](t, Complex64, "complex64")
	checkElement[complex128](t, Complex128, "complex128")
	checkElement[E4M3](t, Float8E4M3, "float8_e4m3fn")
}

func TestUnknownDTypeCountsInBytes(t *testing.T) {
	assert.Equal(t, 1, DType(200).Size())
	assert.Equal(t, "dtype(200)", DType(200).String())
}

func TestZeroViewIsEmptyAndOnTheHost(t *testing.T) {
	var view View
	assert.Equal(t, Host, view.Device())
	assert.Zero(t, view.Size())
	assert.Empty(t, view.Bytes())
}

func TestViewOfTakesSlicesAndViewsWithoutAllocating(t *testing.T) {
	elements := make([]float32, 4)
	var view View
	assert.Zero(t, testing.AllocsPerRun(5, func() { view = ViewOf(ViewOf(elements)) }))
	assert.Equal(t, Of(elements), view)
}

func TestGPUView(t *testing.T) {
	view := OnGPU(0, 0x1000, 12, Float32)
	assert.Equal(t, 0, view.Device())
	assert.Equal(t, uint64(0x1000), view.Address())
	assert.Equal(t, "12 float32 on cuda:0", view.String())
	assert.Equal(t, OnGPU(0, 0x1008, 3, Float32), view.Slice(2, 5))
	assert.Panics(t, func() { view.Bytes() })
}

func TestSlice(t *testing.T) {
	view := Of([]int32{10, 11, 12, 13})
	assert.Equal(t, []int32{11, 12}, Elements[int32](view.Slice(1, 3).Bytes()))
	assert.Equal(t, view.Address()+4, view.Slice(1, 3).Address())
	assert.Empty(t, view.Slice(4, 4).Bytes())
	for _, bounds := range [][2]int{{-1, 2}, {3, 2}, {0, 5}} {
		assert.Panics(t, func() { view.Slice(bounds[0], bounds[1]) }, "%v", bounds)
	}
}

func TestOverlaps(t *testing.T) {
	host := Of(make([]int32, 8))
	gpu := OnGPU(0, host.Address(), 8, Int32)
	for _, c := range []struct {
		name string
		a, b View
		want bool
	}{
		{"the same view", host, host, true},
		{"one shared element", host.Slice(0, 4), host.Slice(3, 8), true},
		{"one shared byte", gpu, OnGPU(0, gpu.Address()+31, 1, Uint8), true},
		{"neighbours", host.Slice(0, 4), host.Slice(4, 8), false},
		{"an empty view inside", gpu, gpu.Slice(2, 2), false},
		{"host and GPU", host, gpu, false},
		{"two GPUs", gpu, OnGPU(1, gpu.Address(), 8, Int32), false},
	} {
		assert.Equal(t, c.want, c.a.Overlaps(c.b), c.name)
		assert.Equal(t, c.want, c.b.Overlaps(c.a), c.name)
	}
}
