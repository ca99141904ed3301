package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

// A combiner emits code that folds term into total. It leaves term as it is.
type combiner func(term, total vector)

// An instruction is one of avo's emitters. Those with AVX-512 forms are variadic.
type instruction interface {
	func(...Op) | func(a, b, result Op)
}

// single is the combiner for an op that is one instruction.
func single[I instruction](emit I) combiner {
	return func(term, total vector) {
		switch emit := any(emit).(type) {
		case func(...Op):
			emit(term, total, total)
		case func(a, b, result Op):
			emit(term, total, total)
		}
	}
}

func minInt64(term, total vector) {
	termIsLess := YMM()
	VPCMPGTQ(term, total, termIsLess)
	VPBLENDVB(termIsLess, term, total, total)
}

func maxInt64(term, total vector) {
	termIsGreater := YMM()
	VPCMPGTQ(total, term, termIsGreater)
	VPBLENDVB(termIsGreater, term, total, total)
}

// minFloat matches Go's min. Given a NaN or two zeros, the instruction just returns one fixed
// operand, so it runs both ways round: OR then keeps a NaN, and prefers -0.
func minFloat(least func(...Op)) combiner {
	return func(term, total vector) {
		swapped := like(total)
		least(total, term, swapped)
		least(term, total, total)
		VORPS(swapped, total, total)
	}
}

// maxFloat matches Go's max, as minFloat does min. AND prefers +0 but loses a NaN, which the
// comparison puts back.
func maxFloat(greatest, compare func(...Op)) combiner {
	const unordered, allOnes = U8(3), U8(0xff)
	return func(term, total vector) {
		if total.Size() == uint(avx512) {
			swapped, isNaN := like(total), K()
			compare(unordered, term, total, isNaN)
			greatest(total, term, swapped)
			greatest(term, total, total)
			VANDPS(swapped, total, total)
			VPTERNLOGD(allOnes, total, total, isNaN, total)
			return
		}
		swapped, isNaN := YMM(), YMM()
		compare(unordered, term, total, isNaN)
		greatest(total, term, swapped)
		greatest(term, total, total)
		VANDPS(swapped, total, total)
		VORPS(isNaN, total, total)
	}
}

func like(v vector) vector { return width(v.Size()).vector() }
