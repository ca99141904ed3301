package pg

import (
	"github.com/mooncake-go/mooncake/internal/collective"
	"github.com/mooncake-go/mooncake/internal/reduce"
	"github.com/mooncake-go/mooncake/tensor"
)

// Op is a reduction. Terms are folded in rank order, so every rank gets the same bits.
// 16-bit floats accumulate in float32, and integers wrap. On bool, Sum and Max mean "or", and
// Product and Min mean "and". The zero Op is Sum.
type Op struct{ reduction collective.Reduction }

func op(o reduce.Op) Op { return Op{collective.Reduction{Op: o}} }

var (
	// Sum adds.
	Sum = op(reduce.Sum)
	// Product multiplies.
	Product = op(reduce.Product)
	// Min takes the least term, or NaN if there is one. It is not for complex numbers.
	Min = op(reduce.Min)
	// Max takes the greatest term, or NaN if there is one. It is not for complex numbers.
	Max = op(reduce.Max)
	// Avg divides the sum by the number of ranks, toward zero for integers. It is not for bool.
	Avg = op(reduce.Avg)
	// And is bitwise, for integers and bool.
	And = op(reduce.And)
	// Or is bitwise, for integers and bool.
	Or = op(reduce.Or)
	// Xor is bitwise, for integers and bool.
	Xor = op(reduce.Xor)
)

// PremulSum is Sum after each rank has multiplied its terms by its own factor, and rounded them to
// their type. It is for floating-point and complex numbers.
func PremulSum(factor float64) Op {
	return Op{collective.Reduction{Op: reduce.PremulSum, Factor: factor}}
}

// PremulSumAt is PremulSum with the factor in memory: one float of any width. On a GPU it is read
// in stream order.
func PremulSumAt(factor tensor.View) Op {
	return Op{collective.Reduction{Op: reduce.PremulSum, FactorAt: &factor}}
}

// String returns the reduction's name.
func (o Op) String() string { return o.reduction.Op.String() }
