package tensor

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A smallFloat describes a format by its fields, so that its values can be worked out afresh.
type smallFloat struct {
	name                       string
	exponentBits, mantissaBits int
	largest                    uint32 // the code of the largest finite value
	hasInfinity                bool
	widen                      func(code uint32) float32
	round                      func(float32) uint32
}

var smallFloats = []smallFloat{
	{
		"BF16", 8, 7, 0x7f7f, true,
		func(code uint32) float32 { return BF16(code).Float32() },
		func(f float32) uint32 { return uint32(ToBF16(f)) },
	},
	{
		"F16", 5, 10, 0x7bff, true,
		func(code uint32) float32 { return F16(code).Float32() },
		func(f float32) uint32 { return uint32(ToF16(f)) },
	},
	{
		"E4M3", 4, 3, 0x7e, false,
		func(code uint32) float32 { return E4M3(code).Float32() },
		func(f float32) uint32 { return uint32(ToE4M3(f)) },
	},
}

func (s smallFloat) signBit() uint32 { return 1 << (s.exponentBits + s.mantissaBits) }

// value returns what a code without a sign would mean if every code were finite.
func (s smallFloat) value(code uint32) float64 {
	exponent, mantissa := int(code>>s.mantissaBits), code&(1<<s.mantissaBits-1)
	if exponent > 0 {
		mantissa |= 1 << s.mantissaBits
	}
	bias := 1<<(s.exponentBits-1) - 1
	return math.Ldexp(float64(mantissa), max(exponent, 1)-bias-s.mantissaBits)
}

// overflow returns the code for magnitudes that are too large.
func (s smallFloat) overflow() uint32 {
	if s.hasInfinity {
		return s.largest + 1
	}
	return s.largest
}

func TestEveryCodeWidensExactly(t *testing.T) {
	for _, s := range smallFloats {
		for code := range s.signBit() {
			positive, negative := s.widen(code), s.widen(s.signBit()|code)
			if code > s.overflow() {
				require.True(t, math.IsNaN(float64(positive)) && math.IsNaN(float64(negative)), "%s %#x", s.name, code)
				continue
			}
			want := float32(math.Inf(1))
			if code <= s.largest {
				want = float32(s.value(code))
			}
			require.Equal(t, math.Float32bits(want), math.Float32bits(positive), "%s %#x", s.name, code)
			require.Equal(t, math.Float32bits(-want), math.Float32bits(negative), "%s -%#x", s.name, code)
		}
	}
}

// Rounding can change only at the midpoint of two neighbours, so this looks at and around each.
func TestEveryBoundaryRoundsToNearestEven(t *testing.T) {
	infinity := float32(math.Inf(1))
	for _, s := range smallFloats {
		check := func(f float32, want uint32) {
			want = min(want, s.overflow())
			if got := [2]uint32{s.round(f), s.round(-f)}; got != [2]uint32{want, s.signBit() | want} {
				require.Failf(t, "wrong rounding", "%s of ±%x is %#x, want ±%#x", s.name, f, got, want)
			}
		}
		for code := range s.largest + 1 {
			exact, midpoint := float32(s.value(code)), float32((s.value(code)+s.value(code+1))/2)
			check(math.Nextafter32(exact, 0), code)
			check(exact, code)
			check(math.Nextafter32(exact, infinity), code)
			check(math.Nextafter32(midpoint, 0), code)
			check(midpoint, code+code&1)
			check(math.Nextafter32(midpoint, infinity), code+1)
		}
		check(math.MaxFloat32, s.overflow())
		check(infinity, s.overflow())
	}
}

func TestNaNStaysNaN(t *testing.T) {
	for _, bits := range []uint32{0x7f800001, 0x7fc00000, 0x7fffffff, 0xff800001, 0xffffffff} {
		nan := math.Float32frombits(bits)
		for _, s := range smallFloats {
			assert.True(t, math.IsNaN(float64(s.widen(s.round(nan)))), "%s of %#x", s.name, bits)
		}
		assert.Equal(t, E4M3(0x7f), ToE4M3(nan))
	}
}
