package tcp

import (
	"bytes"
	"slices"

	"github.com/mooncake-go/mooncake/tensor"
)

const (
	// copiedBytes is the most data that is cheaper to copy beside its head than to give a vector of its own.
	copiedBytes = 1 << 10
	chunkBytes  = 32 << 10
)

// outbox is the bytes that wait for the socket.
type outbox struct {
	// pieces[sent:] wait. Heads and short data are in chunk, and the last piece ends with it if joined is set.
	pieces [][]byte
	sent   int
	chunk  []byte
	joined bool
}

func (o *outbox) waiting() [][]byte { return o.pieces[o.sent:] }

func (o *outbox) add(h head, data []byte) {
	var copied []byte
	if len(data) <= copiedBytes || h.kind == note {
		copied, data = data, nil
	}
	if cap(o.chunk)-len(o.chunk) < headBytes+len(copied) {
		o.chunk, o.joined = make([]byte, 0, chunkBytes), false
	}
	from := len(o.chunk)
	o.chunk = append(h.appendTo(o.chunk), copied...)
	if last := len(o.pieces) - 1; o.joined {
		o.pieces[last] = o.chunk[from-len(o.pieces[last]):]
	} else {
		o.pieces = append(o.pieces, o.chunk[from:])
	}
	if o.joined = data == nil; !o.joined {
		o.pieces = append(o.pieces, data)
	}
}

// consume drops the bytes that were written.
func (o *outbox) consume(count int) {
	for o.sent < len(o.pieces) && count >= len(o.pieces[o.sent]) {
		count -= len(o.pieces[o.sent])
		o.sent++
	}
	if o.sent == len(o.pieces) {
		clear(o.pieces)
		*o = outbox{pieces: o.pieces[:0], chunk: o.chunk[:0]}
		return
	}
	if o.pieces[o.sent] = o.pieces[o.sent][count:]; o.sent > len(o.pieces)/2 {
		o.pieces, o.sent = slices.Delete(o.pieces, 0, o.sent), 0
	}
}

// detach copies the pieces that lie in memory.
func (o *outbox) detach(memory []byte) {
	start := tensor.Of(memory).Address()
	for i, piece := range o.waiting() {
		if tensor.Of(piece).Address()-start < uint64(len(memory)) {
			o.pieces[o.sent+i] = bytes.Clone(piece)
		}
	}
}
