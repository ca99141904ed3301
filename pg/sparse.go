package pg

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/mooncake-go/mooncake/internal/collective"
	"github.com/mooncake-go/mooncake/internal/fault"
	"github.com/mooncake-go/mooncake/internal/reduce"
	"github.com/mooncake-go/mooncake/tensor"
)

// Sparse is a tensor in host memory, in coordinate form.
type Sparse struct {
	// Shape is that of the whole tensor. Its first Dims dimensions are sparse, and the rest dense.
	Shape []int
	Dims  int
	// Count is the number of entries. Indices holds the Dims coordinates of one after another, and
	// Values their dense blocks. An index may repeat, which means a sum.
	Count   int
	Indices []int64
	Values  tensor.View
}

func (s *Sparse) blockLen() int {
	length := 1
	for _, extent := range s.Shape[s.Dims:] {
		length *= extent
	}
	return length
}

func (s *Sparse) check(g *Group) error {
	if g.onGPU() {
		return fault.Argument("sparse all_reduce works on host memory only")
	}
	if s.Dims < 0 || s.Dims > len(s.Shape) || s.Count < 0 || len(s.Indices) != s.Count*s.Dims || s.Values.Len() != s.Count*s.blockLen() {
		return fault.Argument("sparse all_reduce: %d indices and %d values are not %d entries of shape %v with %d sparse dimensions",
			len(s.Indices), s.Values.Len(), s.Count, s.Shape, s.Dims)
	}
	for i, index := range s.Indices {
		if index < 0 || index >= int64(s.Shape[i%s.Dims]) {
			return fault.Argument("sparse all_reduce: index %d is outside dimension %d of shape %v", index, i%s.Dims, s.Shape)
		}
	}
	if !reduce.Defined(s.Values.DType(), reduce.Sum) {
		return fault.Argument("sparse all_reduce: sum is not defined for dtype %s", s.Values.DType())
	}
	return collective.CheckView("sparse all_reduce", s.Values, tensor.Host)
}

// AllReduceSparse returns the sum of every rank's tensor, with sorted indices that do not repeat.
func AllReduceSparse(ctx context.Context, g *Group, own Sparse) (sum Sparse, err error) {
	if err := own.check(g); err != nil {
		return sum, g.Refuse(ctx, err)
	}
	type summary struct {
		Call  string
		Count int
	}
	err = g.exclusively(ctx, func(g *Group) error {
		call := fmt.Sprintf("called sparse all_reduce(%s, shape %v, %d sparse dimensions)", own.Values.DType(), own.Shape, own.Dims)
		summaries, err := AllGatherObjects(ctx, g, summary{call, own.Count})
		if err != nil {
			return err
		}
		blockBytes := own.blockLen() * own.Values.DType().Size()
		indices, values := make([][]int64, g.Size()), make([][]byte, g.Size())
		for rank, theirs := range summaries {
			if theirs.Call != summaries[0].Call {
				return &MismatchError{Ranks: [2]int{0, rank}, Calls: [2]string{summaries[0].Call, theirs.Call}}
			}
			indices[rank], values[rank] = make([]int64, theirs.Count*own.Dims), alignedBytes(theirs.Count*blockBytes)
		}
		if err := AllGatherList(ctx, g, indices, own.Indices); err != nil {
			return err
		}
		if err := AllGatherList(ctx, g, values, own.Values.Bytes()); err != nil {
			return err
		}
		var entries []sparseEntry
		for rank, theirs := range summaries {
			for i := range theirs.Count {
				entries = append(entries, sparseEntry{indices[rank][i*own.Dims:][:own.Dims], values[rank][i*blockBytes:][:blockBytes], len(entries)})
			}
		}
		sum = coalesce(own, entries)
		return nil
	})
	return sum, err
}

// alignedBytes returns memory that is aligned for any dtype.
func alignedBytes(size int) []byte { return tensor.Of(make([]uint64, (size+7)/8)).Bytes()[:size] }

type sparseEntry struct {
	index []int64
	block []byte
	// order keeps terms in rank order, so that every rank gets the same bits.
	order int
}

func coalesce(like Sparse, entries []sparseEntry) Sparse {
	slices.SortFunc(entries, func(a, b sparseEntry) int { return cmp.Or(slices.Compare(a.index, b.index), a.order-b.order) })
	dtype, blockLen := like.Values.DType(), like.blockLen()
	sum, blockBytes := Sparse{Shape: like.Shape, Dims: like.Dims}, blockLen*dtype.Size()
	values := alignedBytes(len(entries) * blockBytes)
	var terms [][]byte
	for i, entry := range entries {
		terms = append(terms, entry.block)
		if i+1 < len(entries) && slices.Equal(entry.index, entries[i+1].index) {
			continue
		}
		reduce.Into(values[sum.Count*blockBytes:][:blockBytes], terms, dtype, reduce.Sum)
		sum.Indices, terms = append(sum.Indices, entry.index...), terms[:0]
		sum.Count++
	}
	sum.Values = tensor.OfBytes(values[:sum.Count*blockBytes], dtype)
	return sum
}
