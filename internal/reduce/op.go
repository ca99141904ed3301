// Package reduce holds the arithmetic that collectives and expert parallelism do on host memory.
package reduce

import (
	"fmt"

	"github.com/mooncake-go/mooncake/tensor"
)

// Op is a way to fold the ranks' elements into one.
type Op uint8

// The reductions. PremulSum folds as Sum does: the caller scales each term first.
const (
	Sum Op = iota
	Product
	Min
	Max
	Avg
	PremulSum
	And
	Or
	Xor
)

var opNames = [...]string{"sum", "product", "min", "max", "avg", "premul_sum", "band", "bor", "bxor"}

func (op Op) String() string {
	if op > Xor {
		return fmt.Sprintf("op(%d)", uint8(op))
	}
	return opNames[op]
}

// Defined reports whether op has a meaning for dtype.
func Defined(dtype tensor.DType, op Op) bool {
	switch {
	case op > Xor:
		return false
	case dtype == tensor.Bool:
		return op != Avg && op != PremulSum
	case dtype <= tensor.Uint64:
		return op != PremulSum
	case dtype <= tensor.Float64:
		return op <= PremulSum
	case dtype <= tensor.Complex128:
		return op <= PremulSum && op != Min && op != Max
	}
	return false
}
