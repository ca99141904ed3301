// Package tensor describes the memory that collectives read and write: element types, and flat
// views of host or GPU memory.
package tensor

import "fmt"

// DType is the type of a view's elements.
type DType uint8

// The element types. Every one can be moved; the 8-bit floats and Opaque cannot be reduced.
const (
	Bool DType = iota
	Int8
	Uint8
	Int16
	Uint16
	Int32
	Uint32
	Int64
	Uint64
	Float16
	BFloat16
	Float32
	Float64
	Complex64
	Complex128
	Float8E4M3
	Float8E5M2
	// Opaque stands for any other type, counted in bytes.
	Opaque
)

var dtypes = [...]struct {
	name  string
	bytes int
}{
	Bool: {"bool", 1}, Int8: {"int8", 1}, Uint8: {"uint8", 1}, Int16: {"int16", 2},
	Uint16: {"uint16", 2}, Int32: {"int32", 4}, Uint32: {"uint32", 4}, Int64: {"int64", 8},
	Uint64: {"uint64", 8}, Float16: {"float16", 2}, BFloat16: {"bfloat16", 2},
	Float32: {"float32", 4}, Float64: {"float64", 8}, Complex64: {"complex64", 8},
	Complex128: {"complex128", 16}, Float8E4M3: {"float8_e4m3fn", 1},
	Float8E5M2: {"float8_e5m2", 1}, Opaque: {"opaque", 1},
}

// Size returns the bytes in one element.
func (d DType) Size() int { return dtypes[min(d, Opaque)].bytes }

// String returns the type's name as PyTorch spells it.
func (d DType) String() string {
	if d > Opaque {
		return fmt.Sprintf("dtype(%d)", uint8(d))
	}
	return dtypes[d].name
}

// Element is the set of Go types that have a DType.
type Element interface {
	bool | int8 | uint8 | int16 | uint16 | int32 | uint32 | int64 | uint64 | int |
		F16 | BF16 | float32 | float64 | complex64 | complex128 | E4M3
}

// DTypeOf returns the DType of T.
func DTypeOf[T Element]() DType { return Of([]T(nil)).dtype }
