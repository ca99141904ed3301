package pg_test

import (
	"context"
	"fmt"
	"log"
	"sync"

	"github.com/mooncake-go/mooncake/pg"
	"github.com/mooncake-go/mooncake/rendezvous"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

// Ranks are usually processes, which call InitFromEnv. Here they are goroutines.
func Example() {
	ctx := context.Background()
	server := must(rendezvous.Listen("127.0.0.1:0"))
	store := must(rendezvous.Dial(ctx, server.Addr().String()))
	var ranks sync.WaitGroup
	for rank := range 3 {
		ranks.Go(func() {
			world := must(pg.Init(ctx, pg.Config{Rank: rank, Size: 3, Store: store}))
			defer world.Close()

			gradient := []float32{1, float32(rank)}
			work := world.Start(ctx, func(ctx context.Context, g *pg.Group) error {
				return pg.AllReduce(ctx, g, gradient, pg.Sum)
			})
			names := must(pg.AllGatherObjects(ctx, world, fmt.Sprint("worker-", rank)))
			if err := work.Wait(ctx); err != nil {
				log.Fatal(err)
			}
			if rank == 0 {
				fmt.Println(gradient, names)
			}
		})
	}
	ranks.Wait()
	_, _ = store.Close(), server.Close()
	// Output: [3 3] [worker-0 worker-1 worker-2]
}
