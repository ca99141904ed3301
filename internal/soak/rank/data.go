package rank

import (
	"bytes"
	"fmt"
	"hash/crc32"

	"github.com/mooncake-go/mooncake/pg"
	"github.com/mooncake-go/mooncake/tensor"
)

// These loops hide from the race detector, under which they would take most of a soak's time.

// element is what one rank gives to another at an index. It is positive, and sums of it do not overflow.
//
//go:norace
func element(salt uint32, from, to, index int) int32 {
	mixed := (salt + uint32(index)) * (0x9e3779b1 + uint32(from)<<21 + uint32(to)<<13)
	return int32((mixed^mixed>>15)*0x85ebca6b>>8) + 1
}

//go:norace
func elements(salt uint32, from, to, length int) []int32 {
	values := make([]int32, length)
	for i := range values {
		values[i] = element(salt, from, to, i)
	}
	return values
}

//go:norace
func reduction(op pg.Op, terms [][]int32) []int32 {
	result, takesMost, averages := make([]int32, len(terms[0])), op == pg.Max, op == pg.Avg
	for i := range result {
		for _, term := range terms {
			if takesMost {
				result[i] = max(result[i], term[i])
			} else {
				result[i] += term[i]
			}
		}
		if averages {
			result[i] /= int32(len(terms))
		}
	}
	return result
}

// spoil keeps what an earlier call wrote from passing for a result.
//
//go:norace
func spoil(values []int32) {
	for i := range values {
		values[i] = -1
	}
}

// expect wants each value to be that of one of the choices.
//
//go:norace
func expect(what string, values []int32, choices ...[]int32) error {
	if bytes.Equal(tensor.Of(values).Bytes(), tensor.Of(choices[0]).Bytes()) {
		return nil
	}
	for i, value := range values {
		matches := false
		for _, choice := range choices {
			matches = matches || choice[i] == value
		}
		if !matches {
			return fmt.Errorf("%s has %d at %d, not %d", what, value, i, choices[0][i])
		}
	}
	return nil
}

func digest(values []int32) uint32 { return crc32.ChecksumIEEE(tensor.Of(values).Bytes()) }
