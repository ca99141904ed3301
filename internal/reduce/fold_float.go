package reduce

import "github.com/mooncake-go/mooncake/tensor"

type float interface{ float32 | float64 }

func foldFloats[T float](dst []byte, terms [][]byte, first int, op Op) {
	out, head, rest := tensor.Elements[T](dst), tensor.Elements[T](terms[0]), terms[1:]
	for i := first; i < len(out); i++ {
		total := head[i]
		for _, term := range rest {
			total = combineFloats(total, tensor.Elements[T](term)[i], op)
		}
		out[i] = finish(total, len(terms), op)
	}
}

// foldF16 and foldBF16 are not one generic function, which could not inline their conversions.
func foldF16(dst []byte, terms [][]byte, first int, op Op) {
	out, head, rest := tensor.Elements[tensor.F16](dst), tensor.Elements[tensor.F16](terms[0]), terms[1:]
	for i := first; i < len(out); i++ {
		total := head[i].Float32()
		for _, term := range rest {
			total = combineFloats(total, tensor.Elements[tensor.F16](term)[i].Float32(), op)
		}
		out[i] = tensor.ToF16(finish(total, len(terms), op))
	}
}

func foldBF16(dst []byte, terms [][]byte, first int, op Op) {
	out, head, rest := tensor.Elements[tensor.BF16](dst), tensor.Elements[tensor.BF16](terms[0]), terms[1:]
	for i := first; i < len(out); i++ {
		total := head[i].Float32()
		for _, term := range rest {
			total = combineFloats(total, tensor.Elements[tensor.BF16](term)[i].Float32(), op)
		}
		out[i] = tensor.ToBF16(finish(total, len(terms), op))
	}
}

func combineFloats[T float](a, b T, op Op) T {
	switch op {
	case Product:
		return a * b
	case Min:
		return min(a, b)
	case Max:
		return max(a, b)
	default:
		return a + b
	}
}

func finish[T float](total T, count int, op Op) T {
	if op == Avg {
		return total / T(count)
	}
	return total
}

// foldComplex folds pairs of T. first counts Ts, not pairs.
func foldComplex[T float](dst []byte, terms [][]byte, first int, op Op) {
	if op != Product {
		foldFloats[T](dst, terms, first, op)
		return
	}
	out, head, rest := tensor.Elements[T](dst), tensor.Elements[T](terms[0]), terms[1:]
	for i := first; i < len(out); i += 2 {
		re, im := head[i], head[i+1]
		for _, term := range rest {
			factor := tensor.Elements[T](term)[i : i+2]
			// The conversions forbid fused multiply-adds, which only some CPUs would get.
			re, im = T(re*factor[0])-T(im*factor[1]), T(re*factor[1])+T(im*factor[0])
		}
		out[i], out[i+1] = re, im
	}
}
