package reduce

import "github.com/mooncake-go/mooncake/tensor"

// Scale sets each element of dst to that element of src times factor, for float and complex types.
// Types made of floats of up to 32 bits multiply in float32, by float32(factor), and round once.
// src is no shorter than dst, and may be exactly the same memory.
func Scale(dst, src []byte, dtype tensor.DType, factor float64) {
	done := scaleVector(dst, src, dtype, factor)
	dst, src = dst[done:], src[done:]
	switch dtype {
	case tensor.Float16:
		scaleHalves(dst, src, float32(factor), tensor.F16.Float32, tensor.ToF16)
	case tensor.BFloat16:
		scaleHalves(dst, src, float32(factor), tensor.BF16.Float32, tensor.ToBF16)
	case tensor.Float32, tensor.Complex64:
		scaleFloats(dst, src, float32(factor))
	case tensor.Float64, tensor.Complex128:
		scaleFloats(dst, src, factor)
	default:
		panic("reduce: cannot scale " + dtype.String())
	}
}

func scaleFloats[T float](dst, src []byte, factor T) {
	out, in := tensor.Elements[T](dst), tensor.Elements[T](src)
	for i := range out {
		out[i] = in[i] * factor
	}
}

func scaleHalves[T tensor.F16 | tensor.BF16](
	dst, src []byte, factor float32, widen func(T) float32, round func(float32) T,
) {
	out, in := tensor.Elements[T](dst), tensor.Elements[T](src)
	for i := range out {
		out[i] = round(widen(in[i]) * factor)
	}
}
