package rendezvous

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestWaiterNeedsEveryKeyOnce(t *testing.T) {
	table := newTable()
	w := table.awaitKeys([]string{"a", "b", "a"})
	table.set([]string{"a", "a"}, [][]byte{nil, nil})
	require.False(t, w.isReleased())
	require.NoError(t, table.append("b", nil))
	require.True(t, w.isReleased())
	require.Empty(t, table.waiters)
}

func TestQueuedItemWakesOneWaiterUntilThatOneLeaves(t *testing.T) {
	table, keys := newTable(), []string{"jobs"}
	first, second, third := table.awaitKeys(keys), table.awaitKeys(keys), table.awaitKeys(keys)
	table.queuePush("jobs", nil)
	require.True(t, first.isReleased())
	require.False(t, second.isReleased())

	table.withdraw(first, false)
	require.True(t, second.isReleased())
	table.withdraw(second, true)
	require.False(t, third.isReleased())
}
