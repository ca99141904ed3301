package reduce

import (
	"math"

	"github.com/mooncake-go/mooncake/tensor"
)

// oracle folds bit patterns in 64-bit arithmetic, and shares no code with the loops.
func oracle(terms [][]byte, bytes int, dtype tensor.DType, op Op) []byte {
	part := component(dtype)
	column := func(i int) []uint64 {
		bits := make([]uint64, len(terms))
		for t, term := range terms {
			bits[t] = bitsAt(term, i, part)
		}
		return bits
	}
	want := make([]byte, 0, bytes+8)
	for i := range bytes / part.Size() {
		var bits uint64
		switch {
		case dtype == tensor.Bool:
			bits = boolOracle(column(i), op)
		case !isFloat(dtype):
			bits = integerOracle(column(i), dtype, op)
		case part != dtype && op == Product:
			bits = complexProductOracle(column(i&^1), column(i|1), part)[i&1]
		default:
			bits = floatOracle(column(i), part, op)
		}
		want = appendBits(want, bits, part)
	}
	return want
}

func boolOracle(column []uint64, op Op) uint64 {
	trues := 0
	for _, bits := range column {
		if bits != 0 {
			trues++
		}
	}
	switch op {
	case Xor:
		return uint64(trues % 2)
	case Product, Min, And:
		return uint64(trues / len(column))
	default:
		return uint64(min(trues, 1))
	}
}

func integerOracle(column []uint64, dtype tensor.DType, op Op) uint64 {
	spare := 64 - 8*dtype.Size()
	isSigned := dtype.String()[0] == 'i'
	less := func(a, b uint64) bool {
		if isSigned {
			return int64(a<<spare) < int64(b<<spare)
		}
		return a < b
	}
	total := column[0]
	for _, x := range column[1:] {
		switch {
		case op == Sum, op == Avg:
			total += x
		case op == Product:
			total *= x
		case op == And:
			total &= x
		case op == Or:
			total |= x
		case op == Xor:
			total ^= x
		case op == Min && less(x, total), op == Max && less(total, x):
			total = x
		}
	}
	switch {
	case op != Avg:
		return total
	case isSigned:
		return uint64(int64(total<<spare) >> spare / int64(len(column)))
	default:
		return total << spare >> spare / uint64(len(column))
	}
}

// accumulated rounds to the accumulator of dtype. One operation on float32 operands, done in
// float64 and rounded again, gives the float32 result.
func accumulated(value float64, dtype tensor.DType) float64 {
	if dtype == tensor.Float64 {
		return float64(value) // the conversion forbids fusing
	}
	return float64(float32(value))
}

func floatOracle(column []uint64, dtype tensor.DType, op Op) uint64 {
	total := decode(column[0], dtype)
	for _, bits := range column[1:] {
		switch x := decode(bits, dtype); {
		case math.IsNaN(x) || math.IsNaN(total): // math.Min would let an infinity win
			total = math.NaN()
		case op == Product:
			total = accumulated(total*x, dtype)
		case op == Min:
			total = math.Min(total, x)
		case op == Max:
			total = math.Max(total, x)
		default:
			total = accumulated(total+x, dtype)
		}
	}
	if op == Avg {
		total /= float64(len(column))
	}
	return encode(total, dtype)
}

func complexProductOracle(reals, imaginaries []uint64, part tensor.DType) [2]uint64 {
	times := func(x, y float64) float64 { return accumulated(x*y, part) }
	a, b := decode(reals[0], part), decode(imaginaries[0], part)
	for t := 1; t < len(reals); t++ {
		c, d := decode(reals[t], part), decode(imaginaries[t], part)
		a, b = accumulated(times(a, c)-times(b, d), part), accumulated(times(a, d)+times(b, c), part)
	}
	return [2]uint64{encode(a, part), encode(b, part)}
}
