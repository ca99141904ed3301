package reduce

import "github.com/mooncake-go/mooncake/tensor"

type integer interface {
	int8 | uint8 | int16 | uint16 | int32 | uint32 | int64 | uint64
}

func foldIntegers[T integer](dst []byte, terms [][]byte, first int, op Op) {
	out, head, rest := tensor.Elements[T](dst), tensor.Elements[T](terms[0]), terms[1:]
	for i := first; i < len(out); i++ {
		total := head[i]
		for _, term := range rest {
			total = combineIntegers(total, tensor.Elements[T](term)[i], op)
		}
		if op == Avg {
			total = divide(total, len(terms))
		}
		out[i] = total
	}
}

func combineIntegers[T integer](a, b T, op Op) T {
	switch op {
	case Product:
		return a * b
	case Min:
		return min(a, b)
	case Max:
		return max(a, b)
	case And:
		return a & b
	case Or:
		return a | b
	case Xor:
		return a ^ b
	default:
		return a + b
	}
}

// divide works in 64 bits because count may not fit in T.
func divide[T integer](total T, count int) T {
	if total < 0 {
		return T(int64(total) / int64(count))
	}
	return T(uint64(total) / uint64(count))
}

func foldBools(dst []byte, terms [][]byte, first int, op Op) {
	if op == Sum {
		op = Or // on 0 and 1, every other op already means what it should
	}
	for i := first; i < len(dst); i++ {
		total := min(terms[0][i], 1)
		for _, term := range terms[1:] {
			total = combineIntegers(total, min(term[i], 1), op)
		}
		dst[i] = total
	}
}
