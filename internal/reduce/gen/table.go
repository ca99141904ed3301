package main

import (
	"slices"
	"strings"

	. "github.com/mmcloughlin/avo/build"
)

// A variant is one loop, and the calls that it serves. A call that no variant serves runs in plain Go.
type variant struct {
	name    string
	dtypes  string   // names in package tensor
	ops     []string // names in package reduce; nil for Scale
	format  format
	combine combiner
}

const (
	integers = "Int8 Uint8 Int16 Uint16 Int32 Uint32 Int64 Uint64"
	singles  = "Float32 Complex64"
	doubles  = "Float64 Complex128"
)

var (
	sum     = []string{"Sum", "PremulSum"}
	average = []string{"Avg"}
	product = []string{"Product"}
	minimum = []string{"Min"}
	maximum = []string{"Max"}
)

var variants = []variant{
	{"orBool", "Bool", []string{"Sum", "Max", "Or"}, truths, single(VPOR)},
	{"andBool", "Bool", []string{"Product", "Min", "And"}, truths, single(VPAND)},
	{"xorBool", "Bool", []string{"Xor"}, truths, single(VPXOR)},

	{"and", integers, []string{"And"}, raw, single(VPAND)},
	{"or", integers, []string{"Or"}, raw, single(VPOR)},
	{"xor", integers, []string{"Xor"}, raw, single(VPXOR)},
	{"sum8", "Int8 Uint8", sum, raw, single(VPADDB)},
	{"sum16", "Int16 Uint16", sum, raw, single(VPADDW)},
	{"sum32", "Int32 Uint32", sum, raw, single(VPADDD)},
	{"sum64", "Int64 Uint64", sum, raw, single(VPADDQ)},
	{"product16", "Int16 Uint16", product, raw, single(VPMULLW)},
	{"product32", "Int32 Uint32", product, raw, single(VPMULLD)},
	{"minInt8", "Int8", minimum, raw, single(VPMINSB)},
	{"maxInt8", "Int8", maximum, raw, single(VPMAXSB)},
	{"minUint8", "Uint8", minimum, raw, single(VPMINUB)},
	{"maxUint8", "Uint8", maximum, raw, single(VPMAXUB)},
	{"minInt16", "Int16", minimum, raw, single(VPMINSW)},
	{"maxInt16", "Int16", maximum, raw, single(VPMAXSW)},
	{"minUint16", "Uint16", minimum, raw, single(VPMINUW)},
	{"maxUint16", "Uint16", maximum, raw, single(VPMAXUW)},
	{"minInt32", "Int32", minimum, raw, single(VPMINSD)},
	{"maxInt32", "Int32", maximum, raw, single(VPMAXSD)},
	{"minUint32", "Uint32", minimum, raw, single(VPMINUD)},
	{"maxUint32", "Uint32", maximum, raw, single(VPMAXUD)},
	{"minInt64", "Int64", minimum, raw, minInt64},
	{"maxInt64", "Int64", maximum, raw, maxInt64},
	{"minUint64", "Uint64", minimum, biased64, minInt64},
	{"maxUint64", "Uint64", maximum, biased64, maxInt64},

	{"sumF16", "Float16", sum, f16, single(VADDPS)},
	{"avgF16", "Float16", average, f16, single(VADDPS)},
	{"productF16", "Float16", product, f16, single(VMULPS)},
	{"minF16", "Float16", minimum, f16, minFloat(VMINPS)},
	{"maxF16", "Float16", maximum, f16, maxFloat(VMAXPS, VCMPPS)},
	{"scaleF16", "Float16", nil, f16, single(VMULPS)},

	{"sumBF16", "BFloat16", sum, bf16, single(VADDPS)},
	{"avgBF16", "BFloat16", average, bf16, single(VADDPS)},
	{"productBF16", "BFloat16", product, bf16, single(VMULPS)},
	{"minBF16", "BFloat16", minimum, exactBF16, minFloat(VMINPS)},
	{"maxBF16", "BFloat16", maximum, exactBF16, maxFloat(VMAXPS, VCMPPS)},
	{"scaleBF16", "BFloat16", nil, bf16, single(VMULPS)},

	{"sumF32", singles, sum, raw, single(VADDPS)},
	{"avgF32", singles, average, raw, single(VADDPS)},
	{"productF32", "Float32", product, raw, single(VMULPS)},
	{"minF32", "Float32", minimum, raw, minFloat(VMINPS)},
	{"maxF32", "Float32", maximum, raw, maxFloat(VMAXPS, VCMPPS)},
	{"scaleF32", singles, nil, raw, single(VMULPS)},

	{"sumF64", doubles, sum, raw, single(VADDPD)},
	{"avgF64", doubles, average, raw, single(VADDPD)},
	{"productF64", "Float64", product, raw, single(VMULPD)},
	{"minF64", "Float64", minimum, raw, minFloat(VMINPD)},
	{"maxF64", "Float64", maximum, raw, maxFloat(VMAXPD, VCMPPD)},
	{"scaleF64", doubles, nil, raw, single(VMULPD)},
}

// widths lists the builds of v. AVX-512 is for the common folds that it measurably speeds up.
func (v variant) widths() []width {
	if slices.Contains([]string{"sumBF16", "sumF16", "sumF32", "minF32", "maxF32"}, v.name) {
		return []width{avx2, avx512}
	}
	return []width{avx2}
}

func (v variant) isDouble() bool { return v.dtypes == doubles }

func (v variant) serves(dtype string) bool { return slices.Contains(strings.Fields(v.dtypes), dtype) }
