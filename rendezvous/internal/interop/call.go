package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/mooncake-go/mooncake/rendezvous"
)

// A call is one line of input. JSON carries bytes as base64.
type call struct {
	Operation string   `json:"operation"`
	Keys      []string `json:"keys"`
	Values    [][]byte `json:"values"`
	Number    int64    `json:"number"`
	TimeoutMs int64    `json:"timeout_ms"`
}

type outcome struct {
	Result any    `json:"result"`
	Error  string `json:"error,omitempty"`
}

func callAll(ctx context.Context, address string) (err error) {
	client, err := rendezvous.Dial(ctx, address)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, client.Close()) }()

	input, output := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	for {
		var c call
		if err := input.Decode(&c); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		result, err := c.perform(ctx, client)
		o := outcome{Result: result}
		if err != nil {
			o.Error = err.Error()
		}
		if err := output.Encode(o); err != nil {
			return err
		}
	}
}

func (c call) perform(ctx context.Context, client *rendezvous.Client) (any, error) {
	ctx, cancel := context.WithTimeout(ctx, time.Duration(c.TimeoutMs)*time.Millisecond)
	defer cancel()
	switch c.Operation {
	case "set":
		return nil, client.Set(ctx, c.Keys[0], c.Values[0])
	case "get":
		return client.Get(ctx, c.Keys[0])
	case "multi_set":
		entries := map[string][]byte{}
		for i, key := range c.Keys {
			entries[key] = c.Values[i]
		}
		return nil, client.MultiSet(ctx, entries)
	case "multi_get":
		return client.MultiGet(ctx, c.Keys...)
	case "append":
		return nil, client.Append(ctx, c.Keys[0], c.Values[0])
	case "add":
		return client.Add(ctx, c.Keys[0], c.Number)
	case "compare_set":
		return client.CompareSet(ctx, c.Keys[0], c.Values[0], c.Values[1])
	case "delete_key":
		return client.Delete(ctx, c.Keys[0])
	case "check":
		return client.Check(ctx, c.Keys...)
	case "wait":
		return nil, client.Wait(ctx, c.Keys...)
	case "barrier":
		return nil, client.Barrier(ctx, c.Keys[0], int(c.Number))
	case "num_keys":
		return client.NumKeys(ctx)
	case "list_keys":
		return client.ListKeys(ctx)
	case "queue_push":
		return nil, client.QueuePush(ctx, c.Keys[0], c.Values[0])
	case "queue_pop":
		return client.QueuePop(ctx, c.Keys[0])
	case "queue_len":
		return client.QueueLen(ctx, c.Keys[0])
	default:
		return nil, fmt.Errorf("unknown operation %q", c.Operation)
	}
}
