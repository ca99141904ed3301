package rendezvous

import "context"

// QueuePush adds value to the back of the queue named key, which should not also name a value.
// PyTorch's server has queues only with libuv, its default.
func (c *Client) QueuePush(ctx context.Context, key string, value []byte) error {
	return c.call(ctx, "push to", keyRequest(queryQueuePush, key, value), (*link).sendConfirmed)
}

// QueuePop takes the front of the queue named key, and waits until there is one or ctx ends. An
// item is lost if ctx ends while it is on its way.
func (c *Client) QueuePop(ctx context.Context, key string) ([]byte, error) {
	return ask(ctx, c, "pop from", keyRequest(queryQueuePop, key), func(l *link, r request) []byte {
		for !l.broken() { // another client may pop between the two steps
			l.wait(request{query: queryWait, keys: r.keys})
			if exchangeNumber(l, r) > 0 {
				return l.in.bytes(MaxMessageBytes)
			}
		}
		return nil
	})
}

// QueueLen returns the number of items in the queue named key.
func (c *Client) QueueLen(ctx context.Context, key string) (int64, error) {
	return ask(ctx, c, "measure queue", keyRequest(queryQueueLen, key), exchangeNumber)
}
