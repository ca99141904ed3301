package tensor

import (
	"math"

	"github.com/x448/float16"
)

// BF16 holds the bits of a bfloat16.
type BF16 uint16

// ToBF16 rounds f to the nearest bfloat16, ties to even.
func ToBF16(f float32) BF16 {
	if math.IsNaN(float64(f)) {
		return 0x7fc0
	}
	bits := math.Float32bits(f)
	return BF16((bits + 0x7fff + bits>>16&1) >> 16)
}

// Float32 returns b's exact value.
func (b BF16) Float32() float32 { return math.Float32frombits(uint32(b) << 16) }

// F16 holds the bits of an IEEE 754 half-precision number.
type F16 uint16

// ToF16 rounds f to the nearest half-precision number, ties to even.
func ToF16(f float32) F16 { return F16(float16.Fromfloat32(f)) }

// Float32 returns h's exact value.
func (h F16) Float32() float32 { return float16.Frombits(uint16(h)).Float32() }

// E4M3 holds the bits of an 8-bit float with 4 exponent bits, 3 mantissa bits and no infinity.
type E4M3 uint8

// MaxE4M3 is the largest finite E4M3.
const MaxE4M3 = 448

// ToE4M3 rounds f to the nearest E4M3, ties to even, and saturates at ±MaxE4M3 as GPUs do.
func ToE4M3(f float32) E4M3 {
	if math.IsNaN(float64(f)) {
		return 0x7f
	}
	sign := E4M3(math.Float32bits(f)>>24) & 0x80
	magnitude := min(math.Abs(float64(f)), MaxE4M3)
	if magnitude < 0x1p-6 {
		return sign | E4M3(math.RoundToEven(magnitude*0x1p9))
	}
	bits := math.Float32bits(float32(magnitude))
	return sign | E4M3((bits+0x7ffff+bits>>20&1)>>20-(127-7)<<3)
}

// Float32 returns e's exact value.
func (e E4M3) Float32() float32 {
	magnitude := uint32(e & 0x7f)
	var value float32
	switch {
	case magnitude == 0x7f:
		return float32(math.NaN())
	case magnitude < 8:
		value = float32(magnitude) * 0x1p-9
	default:
		value = math.Float32frombits((magnitude + (127-7)<<3) << 20)
	}
	if e&0x80 != 0 {
		return -value
	}
	return value
}
