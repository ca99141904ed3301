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
	// Allocate, if set, gives the memory for the sum's values, aligned for their dtype.
	Allocate func(size int) []byte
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
// The ranks merge their indices, and then all-reduce their values in the places that this gives them.
// The survivors' sum also comes with a LostError.
func AllReduceSparse(ctx context.Context, g *Group, own Sparse) (Sparse, error) {
	if err := own.check(g); err != nil {
		return Sparse{}, g.Refuse(ctx, err)
	}
	order := own.sortedEntries()
	sum := Sparse{Shape: own.Shape, Dims: own.Dims}
	var losses losses
	if err := g.exclusively(ctx, func(g *Group) error {
		all, err := own.gatherIndices(ctx, g, order, &losses)
		if err != nil {
			return err
		}
		merged := union(all, own.Dims)
		sum.Indices, sum.Count = merged.indices, merged.count
		sum.Values = own.spread(order, &sum)
		return losses.fatal(AllReduce(ctx, g, sum.Values, Sum))
	}); err != nil {
		return Sparse{}, err
	}
	return sum, losses.err()
}

func (s *Sparse) index(entry int) []int64 { return s.Indices[entry*s.Dims:][:s.Dims] }

func (s *Sparse) sortedEntries() []int {
	order := make([]int, s.Count)
	for entry := range order {
		order[entry] = entry
	}
	slices.SortFunc(order, func(a, b int) int { return cmp.Or(slices.Compare(s.index(a), s.index(b)), a-b) })
	return order
}

// indexSet is sorted indices that do not repeat. With no sparse dimension they are empty, so it has a count.
type indexSet struct {
	indices []int64
	count   int
}

func (set *indexSet) add(index []int64) {
	if set.count == 0 || !slices.Equal(index, set.indices[len(set.indices)-len(index):]) {
		set.indices, set.count = append(set.indices, index...), set.count+1
	}
}

func (s *Sparse) gatherIndices(ctx context.Context, g *Group, order []int, losses *losses) ([]indexSet, error) {
	own := indexSet{indices: make([]int64, 0, len(s.Indices))}
	for _, entry := range order {
		own.add(s.index(entry))
	}
	type summary struct {
		Call  string
		Count int
	}
	call := fmt.Sprintf("called sparse all_reduce(%s, shape %v, %d sparse dimensions)", s.Values.DType(), s.Shape, s.Dims)
	summaries, err := AllGatherObjects(ctx, g, summary{call, own.count})
	if err := losses.fatal(err); err != nil {
		return nil, err
	}
	sets, indices := make([]indexSet, len(summaries)), make([][]int64, len(summaries))
	first := slices.IndexFunc(summaries, func(s summary) bool { return s.Call != "" })
	for rank, theirs := range summaries {
		if theirs.Call != "" && theirs.Call != summaries[first].Call {
			return nil, &MismatchError{Ranks: [2]int{first, rank}, Calls: [2]string{summaries[first].Call, theirs.Call}}
		}
		indices[rank] = make([]int64, theirs.Count*s.Dims)
		sets[rank] = indexSet{indices[rank], theirs.Count}
	}
	err = losses.fatal(AllGatherList(ctx, g, indices, own.indices))
	for rank := range sets {
		if losses.includes(rank) {
			sets[rank] = indexSet{}
		}
	}
	return sets, err
}

func union(sets []indexSet, dims int) indexSet {
	if len(sets) == 1 {
		return sets[0]
	}
	a, b := union(sets[:len(sets)/2], dims), union(sets[len(sets)/2:], dims)
	both := indexSet{indices: make([]int64, 0, max(len(a.indices), len(b.indices)))}
	for a.count+b.count > 0 {
		least := &a
		if a.count == 0 || (b.count > 0 && slices.Compare(b.indices[:dims], a.indices[:dims]) < 0) {
			least = &b
		}
		both.add(least.indices[:dims])
		least.indices, least.count = least.indices[dims:], least.count-1
	}
	return both
}

// spread returns values for the indices of sum: those of s where it has any, and zeros elsewhere.
func (s *Sparse) spread(order []int, sum *Sparse) tensor.View {
	dtype, blockBytes := s.Values.DType(), s.blockLen()*s.Values.DType().Size()
	allocate := s.Allocate
	if allocate == nil {
		allocate = func(size int) []byte { return tensor.Of(make([]uint64, (size+7)/8)).Bytes()[:size] }
	}
	values := allocate(sum.Count * blockBytes)
	var terms [][]byte
	for entry := range sum.Count {
		for terms = terms[:0]; len(order) > 0 && slices.Equal(s.index(order[0]), sum.index(entry)); order = order[1:] {
			terms = append(terms, s.Values.Bytes()[order[0]*blockBytes:][:blockBytes])
		}
		switch block := values[entry*blockBytes:][:blockBytes]; len(terms) {
		case 0:
			clear(block)
		case 1:
			copy(block, terms[0])
		default:
			reduce.Into(block, terms, dtype, reduce.Sum)
		}
	}
	return tensor.OfBytes(values, dtype)
}
