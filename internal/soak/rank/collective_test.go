package rank

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/mooncake-go/mooncake/internal/ranktest"
	"github.com/mooncake-go/mooncake/tensor"
)

func TestTheOracleCatchesAWrongBitAndAWrongSurvivor(t *testing.T) {
	const size = 3
	ranktest.Goroutines(t, size, func(r *ranktest.Rank) {
		m, _, err := newMemories(tensor.Host, size)
		require.NoError(r.T, err)
		for i := range patterns {
			c, all := drawCollective(rand.New(rand.NewPCG(1, uint64(i))), r.World.Rank(), size), everyone(size)
			c.pattern, c.length, c.inPlace = &patterns[i], 100, false
			c.prepare(m)
			require.NoError(r.T, c.run(r.Ctx, r.World, c), c)
			if c.is(noData) || (c.is(toRoot) && c.rank != c.root) {
				continue
			}
			require.NoError(r.T, c.check(all, 0, all), c)
			if other := setOf((c.rank + 1) % size); !c.is(fromRoot) {
				require.Error(r.T, c.check(all&^other, 0, all), c)
			}
			c.dst.values[len(c.dst.values)-1] ^= 1
			require.Error(r.T, c.check(all, 0, all), c)
		}
	})
}
