package rendezvous

import (
	"fmt"
	"io"
	"math/rand/v2"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestValuesOfEverySizeComeBack(t *testing.T) {
	ctx, client := testContext(t), connect(t, startServer(t))
	random := rand.NewChaCha8([32]byte{1})
	for _, size := range []int{0, 1, firstChunkBytes - 1, firstChunkBytes, firstChunkBytes + 1, MaxValueBytes} {
		value := make([]byte, size)
		_, _ = random.Read(value)
		require.NoError(t, client.Set(ctx, "key", value))
		returns(t, value)(client.Get(ctx, "key"))
	}
}

func TestKeyOperations(t *testing.T) {
	ctx, client := testContext(t), connect(t, startServer(t))
	require.NoError(t, client.MultiSet(ctx, map[string][]byte{"b": []byte("2"), "a": []byte("1")}))
	require.NoError(t, client.Append(ctx, "a", []byte("0")))
	require.NoError(t, client.Wait(ctx, "a", "b"))
	returns(t, int64(7))(client.Add(ctx, "a", -3))
	returns(t, [][]byte{[]byte("2"), []byte("7")})(client.MultiGet(ctx, "b", "a"))
	returns(t, [][]byte{})(client.MultiGet(ctx))
	returns(t, []string{"a", "b"})(client.ListKeys(ctx))
	returns(t, true)(client.Check(ctx, "a", "b"))
	returns(t, true)(client.Delete(ctx, "a"))
	returns(t, false)(client.Delete(ctx, "a"))
	returns(t, false)(client.Check(ctx, "a", "b"))
	returns(t, int64(1))(client.NumKeys(ctx))
}

func TestCompareSet(t *testing.T) {
	ctx, client := testContext(t), connect(t, startServer(t))
	first, second := []byte("first"), []byte("second")
	returns(t, first)(client.CompareSet(ctx, "key", first, second))
	returns(t, false)(client.Check(ctx, "key"))
	returns(t, first)(client.CompareSet(ctx, "key", nil, first))
	returns(t, first)(client.CompareSet(ctx, "key", nil, second))
	returns(t, second)(client.CompareSet(ctx, "key", first, second))
}

func TestAddToTextFailsAndChangesNothing(t *testing.T) {
	ctx, client := testContext(t), connect(t, startServer(t))
	require.NoError(t, client.Set(ctx, "name", []byte("text")))
	_, err := client.Add(ctx, "name", 1)
	require.ErrorIs(t, err, io.ErrUnexpectedEOF)
	require.ErrorContains(t, err, `add to "name"`)
	returns(t, []byte("text"))(client.Get(ctx, "name"))
}

func TestOversizedCallsAreRefusedBeforeSending(t *testing.T) {
	ctx, client := testContext(t), connect(t, startServer(t))
	longestKey, longestValue := strings.Repeat("k", MaxKeyBytes), make([]byte, MaxValueBytes)
	entries := map[string][]byte{}
	for i := range MaxMessageBytes / MaxValueBytes {
		entries[fmt.Sprint(i)] = longestValue
	}
	require.ErrorIs(t, client.Set(ctx, longestKey+"k", nil), ErrTooLarge)
	require.ErrorIs(t, client.Set(ctx, "key", make([]byte, MaxValueBytes+1)), ErrTooLarge)
	require.ErrorIs(t, client.Wait(ctx, make([]string, MaxKeysPerCall+1)...), ErrTooLarge)
	require.ErrorIs(t, client.MultiSet(ctx, entries), ErrTooLarge)
	require.NoError(t, client.Set(ctx, longestKey, nil))
}

func TestConcurrentPopsTakeEachItemOnce(t *testing.T) {
	ctx, client := testContext(t), connect(t, startServer(t))
	pushed, popped := make([]string, 32), make([]string, 32)
	var calls sync.WaitGroup
	for i := range pushed {
		pushed[i] = fmt.Sprint(i)
		calls.Go(func() {
			item, err := client.QueuePop(ctx, "jobs")
			assert.NoError(t, err)
			popped[i] = string(item)
		})
		calls.Go(func() { assert.NoError(t, client.QueuePush(ctx, "jobs", []byte(pushed[i]))) })
	}
	calls.Wait()
	require.ElementsMatch(t, pushed, popped)
	returns(t, int64(0))(client.QueueLen(ctx, "jobs"))
}

func TestBarrierHoldsUntilTheLastCaller(t *testing.T) {
	ctx, server := testContext(t), startServer(t)
	client := connect(t, server)
	var calls sync.WaitGroup
	for range 2 {
		calls.Go(func() { assert.NoError(t, client.Barrier(ctx, "gate", 3)) })
	}
	awaitWaiters(t, server, "gate", 2)
	require.NoError(t, client.Barrier(ctx, "gate", 3))
	calls.Wait()
}

func TestPrefixesNest(t *testing.T) {
	ctx, client := testContext(t), connect(t, startServer(t))
	store := WithPrefix(WithPrefix(client, "job"), "group")
	require.NoError(t, store.Set(ctx, "key", []byte("value")))
	returns(t, []byte("value"))(store.Get(ctx, "key"))
	returns(t, []string{"job/group/key"})(client.ListKeys(ctx))
}
