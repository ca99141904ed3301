// Command survive counts its ranks with an all-reduce in each step. Rank 0 is killed on the way, the
// others go on, and its replacement joins them.
//
//	go build ./examples/go/survive
//	mooncake run -n 3 --respawn ./survive
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"syscall"
	"time"

	"github.com/mooncake-go/mooncake/pg"
)

func main() {
	ctx := context.Background()
	world, err := pg.InitFromEnv(ctx)
	check(err)
	if world.Joined() {
		serveUntilWhole(ctx, world)
	} else {
		// A replacement is alone until the members activate it.
		check(world.Join(ctx))
	}
	fmt.Printf("rank %d counts %d ranks again\n", world.Rank(), count(ctx, world))
	check(world.Close())
}

func serveUntilWhole(ctx context.Context, world *pg.Group) {
	for step := 0; ; step++ {
		time.Sleep(10 * time.Millisecond)
		if step == 10 && world.Rank() == 0 {
			check(syscall.Kill(os.Getpid(), syscall.SIGKILL))
		}
		if count(ctx, world) == world.Capacity() {
			continue
		}
		// Members that poll once in each step get the same answer in the same step.
		ready, err := world.PeerState(ctx, 0)
		check(err)
		if ready[0] {
			_, err := world.Activate(ctx, 0)
			check(err)
			return
		}
	}
}

func count(ctx context.Context, world *pg.Group) int {
	ranks := []int32{1}
	err := pg.AllReduce(ctx, world, ranks, pg.Sum)
	if lost, isLoss := errors.AsType[*pg.LostError](err); isLoss {
		// The call has finished over the survivors, and all of them get this error.
		fmt.Printf("rank %d lost %v and counts %d ranks\n", world.Rank(), lost.Ranks, ranks[0])
	} else {
		check(err)
	}
	return int(ranks[0])
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
