package reduce

import (
	"fmt"
	"testing"

	"github.com/mooncake-go/mooncake/tensor"
)

const hiddenSize = 7168

func BenchmarkInto(b *testing.B) {
	for _, dtype := range []tensor.DType{tensor.Float32, tensor.BFloat16, tensor.Float16, tensor.Int64} {
		for _, op := range []Op{Sum, Max} {
			for _, shape := range []struct{ terms, bytes int }{{2, 8}, {2, 64}, {2, 64 << 10}, {8, 64 << 10}} {
				b.Run(fmt.Sprintf("%s/%s/%dx%dB", dtype, op, shape.terms, shape.bytes), func(b *testing.B) {
					random, dst, terms := seeded(), make([]byte, shape.bytes), make([][]byte, shape.terms)
					for i := range terms {
						terms[i] = randomElements(random, dtype, shape.bytes/dtype.Size(), 0)
					}
					measure(b, shape.bytes, func() { Into(dst, terms, dtype, op) })
				})
			}
		}
	}
}

func BenchmarkScale(b *testing.B) {
	src := randomElements(seeded(), tensor.BFloat16, 32<<10, 0)
	dst := make([]byte, len(src))
	measure(b, len(src), func() { Scale(dst, src, tensor.BFloat16, 0.1) })
}

func BenchmarkQuantizeE4M3(b *testing.B) {
	src := randomBF16(seeded(), hiddenSize, 0)
	dst, scales := make([]tensor.E4M3, hiddenSize), make([]float32, hiddenSize/ChannelsPerScale)
	measure(b, 2*hiddenSize, func() { QuantizeE4M3(dst, scales, src) })
}

func BenchmarkWeightedSum(b *testing.B) {
	const topK = 8
	random, dst := seeded(), make([]tensor.BF16, hiddenSize)
	rows, weights := make([][]tensor.BF16, topK), make([]float32, topK)
	for r := range rows {
		rows[r], weights[r] = randomBF16(random, hiddenSize, 0), random.Float32()
	}
	measure(b, 2*hiddenSize*topK, func() { WeightedSum(dst, rows, weights) })
}

func measure(b *testing.B, bytes int, call func()) {
	onEveryPath(b, func(b *testing.B) {
		b.SetBytes(int64(bytes))
		for b.Loop() {
			call()
		}
	})
}
