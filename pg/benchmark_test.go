package pg_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/mooncake-go/mooncake/pg"
)

// With one rank, all of a call's time is its own overhead.
func BenchmarkAllReduceAlone(b *testing.B) {
	world, err := pg.Init(b.Context(), pg.Config{Size: 1})
	require.NoError(b, err)
	defer world.Close()
	ctx, data := b.Context(), []float32{1, 2}
	for b.Loop() && err == nil {
		err = pg.AllReduce(ctx, world, data, pg.Max)
	}
	require.NoError(b, err)
}
