// Command moe does an all-reduce, a dispatch and a combine, and checks their results.
//
//	go build ./examples/go/moe
//	torchrun --nproc-per-node 2 --no-python ./moe
//
// Without torchrun, give each process RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT: rank 0 then
// hosts the store. With -gpu the tensors are on GPUs, which needs the kernels: see package kernels.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"

	"github.com/mooncake-go/mooncake/ep"
	"github.com/mooncake-go/mooncake/pg"
	"github.com/mooncake-go/mooncake/tensor"
)

const tokens, hidden, topK, localExperts = 8, 128, 2, 2

func main() {
	onGPU := flag.Bool("gpu", false, "keep the tensors on a GPU")
	flag.Parse()
	ctx := context.Background()
	world, err := pg.InitFromEnv(ctx)
	check(err)
	d := pickDevice(*onGPU, world.Rank())

	allReduce(ctx, world, d)
	expertLayer(ctx, world, d)
	check(world.Close())
	fmt.Printf("rank %d on %s: all-reduce, dispatch and combine are right\n", world.Rank(), tensor.DeviceName(d.ordinal))
}

func allReduce(ctx context.Context, world *pg.Group, d device) {
	data := put(d, []int32{int32(world.Rank() + 1)})
	if d.ordinal != tensor.Host {
		world = world.On(d.stream)
	}
	check(pg.AllReduce(ctx, world, data, pg.Sum))
	if sum, n := get[int32](d, data)[0], world.Size(); int(sum) != n*(n+1)/2 {
		log.Fatalf("the sum from 1 to %d is not %d", n, sum)
	}
}

// expertLayer runs a layer whose expert e multiplies by e + 1.
func expertLayer(ctx context.Context, world *pg.Group, d device) {
	shape := ep.Shape{MaxTokens: tokens, Hidden: hidden, Experts: localExperts * world.Size()}
	x, ids, weights := make([]tensor.BF16, tokens*hidden), make([]int64, tokens*topK), make([]float32, tokens*topK)
	for i := range x {
		x[i] = tensor.ToBF16(float32((i + world.Rank()) % 7))
	}
	for i := range ids {
		ids[i], weights[i] = int64((i+world.Rank())%shape.Experts), 1/float32(1+i%topK)
	}

	buffer, err := ep.NewBuffer(ctx, world, ep.Config{})
	check(err)
	received, err := buffer.NewReceived(d.ordinal, shape, false)
	check(err)
	options, choices, sums := ep.Options{Stream: d.stream}, put(d, ids), put(d, make([]tensor.BF16, len(x)))
	check(buffer.Dispatch(ctx, ep.Dispatch{Options: options, Tokens: tokens, TopK: topK, X: put(d, x), Experts: choices, Out: received}))

	rows := get[tensor.BF16](d, received.X)
	for local, count := range get[int32](d, received.Counts) {
		own := rows[local*world.Size()*tokens*hidden:][:count*hidden]
		for i := range own {
			own[i] = applyExpert(world.Rank()*localExperts+local, own[i])
		}
	}

	check(buffer.Combine(ctx, ep.Combine{
		Options: options, Tokens: tokens, TopK: topK, X: put(d, rows), Experts: choices,
		Weights: put(d, weights), Handle: received.Handle, Out: sums,
	}))
	for i, sum := range get[tensor.BF16](d, sums) {
		var want float32
		for choice := i / hidden * topK; choice < (i/hidden+1)*topK; choice++ {
			want += weights[choice] * applyExpert(int(ids[choice]), x[i]).Float32()
		}
		if sum != tensor.ToBF16(want) {
			log.Fatalf("token %d has %g, not %g", i/hidden, sum.Float32(), want)
		}
	}
	check(buffer.Close())
}

func applyExpert(expert int, x tensor.BF16) tensor.BF16 {
	return tensor.ToBF16(float32(expert+1) * x.Float32())
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
