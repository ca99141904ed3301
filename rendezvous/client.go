package rendezvous

import (
	"context"
	"fmt"
	"net"
	"strings"
	"sync"
	"time"
)

const (
	maxIdleLinks = 8

	firstRedialDelay = 5 * time.Millisecond
	maxRedialDelay   = 250 * time.Millisecond
)

// Client is a [Store] that lives in a [Server] or in PyTorch's TCPStore. It is safe for concurrent
// use: each call in progress has a connection to itself, so one that waits holds up no other.
//
// A write has been applied when its call returns nil. After an error or a cancellation it may or
// may not have been, and the client stays usable.
type Client struct {
	address  string
	lifetime context.Context // ends at Close, and takes calls in progress with it
	end      context.CancelFunc

	mu   sync.Mutex
	idle []*link
}

var _ Store = (*Client)(nil)

// Dial connects to the store at address, a "host:port". The server may start later, so Dial keeps
// trying until ctx ends. After it returns, ctx has no effect on the client.
func Dial(ctx context.Context, address string) (*Client, error) {
	if err := checkDialAddress(ctx, address); err != nil {
		return nil, fmt.Errorf("rendezvous: dial: %w", err)
	}
	var reason error
	for delay := firstRedialDelay; ; delay = min(2*delay, maxRedialDelay) {
		l, err := dialLink(ctx, address)
		if err == nil {
			c := &Client{address: address, idle: []*link{l}}
			c.lifetime, c.end = context.WithCancel(context.Background())
			return c, nil
		}
		if reason == nil || ctx.Err() == nil { // an attempt that ctx cut short explains nothing
			reason = err
		}
		select {
		case <-ctx.Done():
			return nil, fmt.Errorf("rendezvous: no store at %s: %w (last attempt: %w)", address, ctx.Err(), reason)
		case <-time.After(delay):
		}
	}
}

// checkDialAddress finds the mistakes that no retry would cure.
func checkDialAddress(ctx context.Context, address string) error {
	_, service, err := net.SplitHostPort(address)
	if err != nil {
		return err
	}
	port, err := net.DefaultResolver.LookupPort(ctx, "tcp", service)
	if err == nil && port == 0 {
		return &net.AddrError{Err: "missing port in address", Addr: address}
	}
	return err
}

// Close closes the client's connections. Calls in progress and later calls fail with [ErrClosed].
func (c *Client) Close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.end()
	for _, l := range c.idle {
		_ = l.conn.Close()
	}
	c.idle = nil
	return nil
}

// call gives exchange a link on which to send r, and names the operation in any error.
func (c *Client) call(ctx context.Context, operation string, r request, exchange func(*link, request)) error {
	err := r.checkLimits()
	if err == nil {
		err = c.withLink(ctx, func(l *link) { exchange(l, r) })
	}
	if err != nil {
		return fmt.Errorf("rendezvous: %s%s at %s: %w", operation, describeKeys(r.keys), c.address, err)
	}
	return nil
}

func (c *Client) withLink(ctx context.Context, exchange func(*link)) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	callCtx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(c.lifetime, cancel)()

	l, err := c.borrow(callCtx)
	if err == nil {
		err = l.run(callCtx, func() { exchange(l) })
		c.giveBack(l)
	}
	if err != nil && c.lifetime.Err() != nil {
		return ErrClosed
	}
	return err
}

// borrow dials only once: the server has been up, so a refusal means that it is gone.
func (c *Client) borrow(ctx context.Context) (*link, error) {
	c.mu.Lock()
	if last := len(c.idle) - 1; last >= 0 {
		l := c.idle[last]
		c.idle = c.idle[:last]
		c.mu.Unlock()
		return l, nil
	}
	c.mu.Unlock()
	if c.lifetime.Err() != nil {
		return nil, ErrClosed
	}
	return dialLink(ctx, c.address)
}

func (c *Client) giveBack(l *link) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if l.broken() || c.lifetime.Err() != nil || len(c.idle) == maxIdleLinks {
		_ = l.conn.Close()
		return
	}
	c.idle = append(c.idle, l)
}

func describeKeys(wireKeys []string) string {
	if len(wireKeys) == 0 {
		return ""
	}
	description := fmt.Sprintf(" %.200q", strings.TrimPrefix(wireKeys[0], userKeyPrefix))
	if len(wireKeys) > 1 {
		description += fmt.Sprintf(" and %d more", len(wireKeys)-1)
	}
	return description
}
