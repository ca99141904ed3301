package rendezvous

import (
	"context"
	"slices"
	"strings"
)

func wireKeys(keys ...string) []string { return prefixAll(userKeyPrefix, keys) }

func keyRequest(q query, key string, values ...[]byte) request {
	return request{query: q, keys: wireKeys(key), values: values}
}

// ask makes a call whose exchange yields a result. The result is zero if the call fails.
func ask[T any](
	ctx context.Context, c *Client, operation string, r request, exchange func(*link, request) T,
) (T, error) {
	var result T
	if err := c.call(ctx, operation, r, func(l *link, r request) { result = exchange(l, r) }); err != nil {
		var zero T
		return zero, err
	}
	return result, nil
}

func exchangeNumber(l *link, r request) int64 {
	l.send(r)
	return l.in.int64()
}

func exchangeValue(l *link, r request) []byte {
	l.send(r)
	return l.in.bytes(MaxMessageBytes)
}

// Set stores value under key, replacing any earlier value.
func (c *Client) Set(ctx context.Context, key string, value []byte) error {
	return c.call(ctx, "set", keyRequest(querySet, key, value), (*link).sendConfirmed)
}

// Get returns the value under key, and waits until there is one or ctx ends. The protocol waits
// and reads in two steps, so a key that is deleted between them reads as empty.
func (c *Client) Get(ctx context.Context, key string) ([]byte, error) {
	return ask(ctx, c, "get", keyRequest(queryGet, key), func(l *link, r request) []byte {
		l.wait(request{query: queryWait, keys: r.keys})
		return exchangeValue(l, r)
	})
}

// MultiSet stores every entry in one round trip.
func (c *Client) MultiSet(ctx context.Context, entries map[string][]byte) error {
	r := request{query: queryMultiSet}
	for key, value := range entries {
		r.keys, r.values = append(r.keys, userKeyPrefix+key), append(r.values, value)
	}
	return c.call(ctx, "set", r, (*link).sendConfirmed)
}

// MultiGet is [Client.Get] for several keys. It returns their values in the same order.
func (c *Client) MultiGet(ctx context.Context, keys ...string) ([][]byte, error) {
	r := request{query: queryMultiGet, keys: wireKeys(keys...)}
	return ask(ctx, c, "get", r, func(l *link, r request) [][]byte {
		l.wait(request{query: queryWait, keys: r.keys})
		l.send(r)
		values := make([][]byte, len(keys))
		for i := range values {
			values[i] = l.in.bytes(MaxMessageBytes)
		}
		return values
	})
}

// Append adds suffix to the end of the value under key. A missing key counts as empty.
func (c *Client) Append(ctx context.Context, key string, suffix []byte) error {
	return c.call(ctx, "append to", keyRequest(queryAppend, key, suffix), (*link).sendConfirmed)
}

// Add adds delta to the decimal integer under key, and returns the sum. A missing key counts as 0.
func (c *Client) Add(ctx context.Context, key string, delta int64) (int64, error) {
	return ask(ctx, c, "add to", request{query: queryAdd, keys: wireKeys(key), number: delta}, exchangeNumber)
}

// CompareSet stores desired if key holds expected, or if key is missing and expected is empty. It
// returns what key then holds; if key is still missing it returns expected, as PyTorch does.
func (c *Client) CompareSet(ctx context.Context, key string, expected, desired []byte) ([]byte, error) {
	return ask(ctx, c, "compare and set", keyRequest(queryCompareSet, key, expected, desired), exchangeValue)
}

// Delete removes the value under key, and reports whether there was one.
func (c *Client) Delete(ctx context.Context, key string) (bool, error) {
	deleted, err := ask(ctx, c, "delete", keyRequest(queryDelete, key), exchangeNumber)
	return deleted > 0, err
}

// Check reports, without waiting, whether every key has a value or a queued item.
func (c *Client) Check(ctx context.Context, keys ...string) (bool, error) {
	return ask(ctx, c, "check", request{query: queryCheck, keys: wireKeys(keys...)}, func(l *link, r request) bool {
		l.send(r)
		reply := l.in.byte()
		if reply != replyReady && reply != replyNotReady {
			l.in.fail(errProtocol)
		}
		return reply == replyReady
	})
}

// Wait returns once every key has had a value or a queued item, or when ctx ends.
func (c *Client) Wait(ctx context.Context, keys ...string) error {
	return c.call(ctx, "wait for", request{query: queryWait, keys: wireKeys(keys...)}, (*link).wait)
}

// Barrier adds 1 to the counter under key, and waits until that reaches size. A key serves once,
// and a canceled call still counts. PyTorch 2.11's server has no barrier, and refuses the call.
func (c *Client) Barrier(ctx context.Context, key string, size int) error {
	r := request{query: queryBarrier, keys: wireKeys(key), number: int64(size)}
	return c.call(ctx, "barrier", r, (*link).wait)
}

// NumKeys counts the keys that have a value, including the one in which ranks count themselves.
func (c *Client) NumKeys(ctx context.Context) (int64, error) {
	return ask(ctx, c, "count keys", request{query: queryNumKeys}, exchangeNumber)
}

// ListKeys returns the keys that have a value, sorted.
func (c *Client) ListKeys(ctx context.Context) ([]string, error) {
	return ask(ctx, c, "list keys", request{query: queryListKeys}, func(l *link, r request) (keys []string) {
		l.send(r)
		for _, wireKey := range l.in.keys(maxListedKeys) {
			if key, isUsers := strings.CutPrefix(wireKey, userKeyPrefix); isUsers {
				keys = append(keys, key)
			}
		}
		slices.Sort(keys)
		return keys
	})
}
