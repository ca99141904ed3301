package rendezvous_test

import (
	"context"
	"fmt"
	"time"

	"github.com/mooncake-go/mooncake/rendezvous"
)

func Example() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()

	server, err := rendezvous.Listen("127.0.0.1:0")
	if err != nil {
		panic(err)
	}
	defer func() { _ = server.Close() }()

	client, err := rendezvous.Dial(ctx, server.Addr().String())
	if err != nil {
		panic(err)
	}
	defer func() { _ = client.Close() }()

	store := rendezvous.WithPrefix(client, "job")
	if err := store.Set(ctx, "rank/0", []byte("ready")); err != nil {
		panic(err)
	}
	value, err := store.Get(ctx, "rank/0") // waits for the key, if its writer is late
	if err != nil {
		panic(err)
	}
	fmt.Println(string(value))
	// Output: ready
}
