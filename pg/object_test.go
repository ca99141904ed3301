package pg_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/mooncake-go/mooncake/internal/ranktest"
	"github.com/mooncake-go/mooncake/pg"
	"github.com/mooncake-go/mooncake/tensor"
)

func TestObjectCollectives(t *testing.T) {
	type note struct {
		Text string
		Next *note
	}
	notes := []note{{}, {Text: strings.Repeat("x", 1<<20)}, {Next: &note{Text: "inner"}}}
	ranktest.Goroutines(t, 3, func(r *ranktest.Rank) {
		g, own := r.World, notes[r.World.Rank()]
		all, err := pg.AllGatherObjects(r.Ctx, g, own)
		require.NoError(r.T, err)
		assert.Equal(r.T, notes, all)
		all, err = pg.GatherObjects(r.Ctx, g, own, 1)
		require.NoError(r.T, err)
		assert.Equal(r.T, [][]note{{}, notes, {}}[g.Rank()], all)
		one, err := pg.BroadcastObject(r.Ctx, g, own, 2)
		require.NoError(r.T, err)
		assert.Equal(r.T, notes[2], one)
		one, err = pg.ScatterObjects(r.Ctx, g, notes, 0)
		require.NoError(r.T, err)
		assert.Equal(r.T, own, one)

		_, err = pg.BroadcastObject[any](r.Ctx, g, note{}, 0)
		require.ErrorContains(r.T, err, "cannot encode an object")
		_, err = pg.ScatterObjects(r.Ctx, g, notes[:2], 0)
		require.ErrorContains(r.T, err, "with 0 elements for rank 2, but rank 2 has room for 1")
		requireSum(r.T, g)
	})
}

func TestAllReduceSparse(t *testing.T) {
	ranktest.Goroutines(t, 3, func(r *ranktest.Rank) {
		own := []pg.Sparse{
			{Count: 3, Indices: []int64{4, 0, 1, 2, 4, 0}, Values: tensor.Of([]float32{1, 2, 3, 4, 5, 6})},
			{Values: tensor.Of([]float32{})},
			{Count: 2, Indices: []int64{1, 2, 1, 1}, Values: tensor.Of([]float32{10, 20, 30, 40})},
		}[r.World.Rank()]
		own.Shape, own.Dims = []int{5, 3, 2}, 2
		sum, err := pg.AllReduceSparse(r.Ctx, r.World, own)
		require.NoError(r.T, err)
		assert.Equal(r.T, 3, sum.Count)
		assert.Equal(r.T, []int64{1, 1, 1, 2, 4, 0}, sum.Indices)
		assert.Equal(r.T, []float32{30, 40, 13, 24, 6, 8}, tensor.Elements[float32](sum.Values.Bytes()))

		own.Shape[0] += r.World.Rank() / 2
		_, err = pg.AllReduceSparse(r.Ctx, r.World, own)
		require.ErrorContains(r.T, err, "shape [5 3 2], 2 sparse dimensions), but rank 2 called sparse all_reduce(float32, shape [6 3 2]")
		_, err = pg.AllReduceSparse(r.Ctx, r.World, pg.Sparse{Shape: []int{2}, Dims: 1, Count: 1, Indices: []int64{2}, Values: tensor.Of([]int{1})})
		require.ErrorContains(r.T, err, "index 2 is outside dimension 0")
		own.Count += r.World.Rank() % 2
		_, err = pg.AllReduceSparse(r.Ctx, r.World, own)
		require.ErrorContains(r.T, err, "0 indices and 0 values are not 1 entries")
	})
}
